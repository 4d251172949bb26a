//! Walks an export request, and decodes one record at a time. Decoded whole, a request of tiny
//! records would take a hundred times its size.

use std::fmt::Display;

use opentelemetry_proto::tonic::{
    common::v1::InstrumentationScope, logs::v1::LogRecord, resource::v1::Resource,
};
use prost::{
    Message,
    encoding::{DecodeContext, WireType, decode_key, decode_varint, skip_field},
};
use serde::{
    Deserialize,
    de::{DeserializeOwned, IgnoredAny},
};
use serde_json::value::RawValue;

use super::{Fingerprint, Intake, Stop, payload::Origin};
use crate::{event::Refusal, http::Problem, ingestion::formats::split::each_element};

/// Each level of the request has at most these two fields that matter.
#[derive(Clone, Copy)]
pub(super) enum Field {
    /// The resource or the scope, by its number in protobuf.
    Header(u32),
    /// The list of the next level, likewise.
    List(u32),
}

/// Any level in JSON. Some writers spell the names with underscores, and to pass those over as
/// unknown would drop their records in silence.
#[derive(Deserialize)]
struct Level<'a> {
    #[serde(borrow, rename = "resource", alias = "scope")]
    header: Option<&'a RawValue>,
    #[serde(borrow, rename = "resourceLogs", alias = "scopeLogs", alias = "logRecords")]
    list: Option<&'a RawValue>,
    resource_logs: Option<IgnoredAny>,
    scope_logs: Option<IgnoredAny>,
    log_records: Option<IgnoredAny>,
}

pub(super) fn malformed(cause: impl Display) -> Stop {
    Problem::bad_request(format!("the body is not an OTLP logs request: {cause}")).into()
}

pub(super) fn records<M: Encoded>(
    export: M,
    request: &Fingerprint,
    intake: &mut Intake<'_>,
) -> Result<(), Stop> {
    let most = intake.event_bytes();
    export.each(Field::List(1), &mut |by_resource| {
        let resource: Result<Resource, Refusal> = by_resource.one(Field::Header(1), most)?;
        let origin = resource.map(Origin::new);
        by_resource.each(Field::List(2), &mut |by_scope| {
            let scope: Result<InstrumentationScope, Refusal> =
                by_scope.one(Field::Header(1), most)?;
            by_scope.each(Field::List(2), &mut |encoded| match (
                &origin,
                &scope,
                &encoded.decode_within::<LogRecord>(most),
            ) {
                (Ok(origin), Ok(scope), Ok(record)) => origin.offer(scope, record, request, intake),
                (Err(refusal), ..) | (_, Err(refusal), _) | (.., Err(refusal)) => {
                    intake.reject(encoded.bytes(), refusal.clone())
                }
            })
        })
    })
}

/// A message that is still in its encoding.
pub(super) trait Encoded: Copy {
    /// Visits the messages in a field.
    fn each(
        self,
        field: Field,
        visit: &mut dyn FnMut(Self) -> Result<(), Stop>,
    ) -> Result<(), Stop>;

    fn decode<T: Message + DeserializeOwned + Default>(self) -> Result<T, String>;

    fn bytes(&self) -> &[u8];

    fn decode_within<T: Message + DeserializeOwned + Default>(
        self,
        most: usize,
    ) -> Result<T, Refusal> {
        if self.bytes().len() > most {
            return Err(Refusal::past_limit(format!(
                "is past the limit of {most} bytes (limits.event_bytes)"
            )));
        }
        self.decode()
            .map_err(|cause| Refusal::invalid("", format!("is not as OTLP defines it: {cause}")))
    }

    fn one<T: Message + DeserializeOwned + Default>(
        self,
        field: Field,
        most: usize,
    ) -> Result<Result<T, Refusal>, Stop> {
        let mut found = None;
        self.each(field, &mut |message| {
            found = Some(message);
            Ok(())
        })?;
        Ok(found.map_or_else(|| Ok(T::default()), |message| message.decode_within(most)))
    }
}

impl Encoded for &[u8] {
    fn each(
        mut self,
        field: Field,
        visit: &mut dyn FnMut(Self) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        let (Field::Header(number) | Field::List(number)) = field;
        while !self.is_empty() {
            let (tag, wire_type) = decode_key(&mut self).map_err(malformed)?;
            if (tag, wire_type) != (number, WireType::LengthDelimited) {
                skip_field(wire_type, tag, &mut self, DecodeContext::default())
                    .map_err(malformed)?;
                continue;
            }
            let length = decode_varint(&mut self).map_err(malformed)? as usize;
            visit(self.split_off(..length).ok_or_else(|| malformed("it is cut short"))?)?;
        }
        Ok(())
    }

    fn decode<T: Message + Default>(self) -> Result<T, String> {
        T::decode(self).map_err(|error| error.to_string())
    }

    fn bytes(&self) -> &[u8] {
        self
    }
}

impl Encoded for &RawValue {
    fn each(
        self,
        field: Field,
        visit: &mut dyn FnMut(Self) -> Result<(), Stop>,
    ) -> Result<(), Stop> {
        if !self.get().starts_with('{') {
            return Err(malformed("an object is expected"));
        }
        let level: Level<'_> = serde_json::from_str(self.get()).map_err(malformed)?;
        if level.resource_logs.or(level.scope_logs).or(level.log_records).is_some() {
            return Err(malformed("its names must be in lowerCamelCase, such as resourceLogs"));
        }
        match (field, level.header, level.list) {
            (Field::Header(_), Some(header), _) => visit(header),
            (Field::List(_), _, Some(list)) if list.get().starts_with('[') => {
                each_element(list, visit)
            }
            (Field::List(_), _, Some(_)) => Err(malformed("an array is expected")),
            _ => Ok(()),
        }
    }

    fn decode<T: DeserializeOwned>(self) -> Result<T, String> {
        serde_json::from_str(self.get()).map_err(|error| error.to_string())
    }

    fn bytes(&self) -> &[u8] {
        self.get().as_bytes()
    }
}
