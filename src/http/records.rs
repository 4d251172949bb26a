//! How a record looks over HTTP, for the plane that writes it and the one that reads it.

use actix_web::{HttpResponse, http::header};
use serde::Serialize;
use utoipa::ToSchema;

use super::{Problem, Request};
use crate::event::{
    Catalog, RecordChange, RecordKey, Seq, excerpt,
    json::{self, Json, JsonRef},
};

const MAX_ID_BYTES: usize = 512;

#[derive(Serialize, ToSchema)]
#[schema(as = Record)]
pub struct RecordView<'a> {
    kind: &'a str,
    id: &'a str,
    #[schema(value_type = Value)]
    value: Option<Json>,
    /// The seq of the entry that set the value, which is also the ETag.
    #[schema(value_type = u64)]
    seq: Seq,
}

impl<'a> RecordView<'a> {
    pub fn new(change: &'a RecordChange<'_>, seq: Seq) -> Self {
        let RecordKey { kind, id } = &change.key;
        Self { kind, id, value: change.value.map(JsonRef::to_owned), seq }
    }

    pub fn response(&self) -> HttpResponse {
        HttpResponse::Ok().insert_header(etag(self.seq)).json(self)
    }
}

pub fn etag(seq: Seq) -> (header::HeaderName, String) {
    (header::ETAG, format!("\"{seq}\""))
}

pub fn no_record() -> Problem {
    Problem::not_found("there is no such record")
}

pub fn record_kind(request: &Request, catalog: &Catalog) -> Result<String, Problem> {
    match request.segment(1)? {
        kind if catalog.has_kind(&kind) => Ok(kind),
        kind => Err(Problem::not_found(format!(
            "the kind {0} is not declared. Add the line [records.{0}] to the configuration file",
            json::to_string(&excerpt(&kind, 64))
        ))),
    }
}

pub fn record_key(request: &Request, catalog: &Catalog) -> Result<RecordKey, Problem> {
    let (kind, id) = (record_kind(request, catalog)?, request.segment(2)?);
    if id.len() > MAX_ID_BYTES || id.contains(char::is_control) {
        let detail = format!(
            "a record's id must be at most {MAX_ID_BYTES} bytes, with no control characters"
        );
        return Err(Problem::bad_request(detail));
    }
    Ok(RecordKey { kind, id })
}

/// `If-Match` and `If-None-Match`. Each is asked about the record's seq, or `None` if it is absent.
pub struct Preconditions {
    matching: Option<Vec<Tag>>,
    not_matching: Option<Vec<Tag>>,
}

enum Tag {
    Any,
    Seq(Seq),
    /// Well-formed, but none of ours.
    Other,
}

impl Preconditions {
    pub fn of(request: &Request) -> Result<Self, Problem> {
        Ok(Self {
            matching: tags(request, header::IF_MATCH)?,
            not_matching: tags(request, header::IF_NONE_MATCH)?,
        })
    }

    pub fn any(&self) -> bool {
        self.matching.is_some() || self.not_matching.is_some()
    }

    pub fn if_match(&self, present: Option<Seq>) -> bool {
        self.matching.as_ref().is_none_or(|tags| names(tags, present))
    }

    pub fn if_none_match(&self, present: Option<Seq>) -> bool {
        !self.not_matching.as_ref().is_some_and(|tags| names(tags, present))
    }
}

fn names(tags: &[Tag], present: Option<Seq>) -> bool {
    tags.iter().any(|tag| match tag {
        Tag::Any => present.is_some(),
        Tag::Seq(seq) => present == Some(*seq),
        Tag::Other => false,
    })
}

/// A bare seq is read too, as a shell leaves it, and so is a weak tag, as a compressing proxy does.
/// Anything unreadable is an error: to ignore it would make a conditional write unconditional.
fn tags(request: &Request, name: header::HeaderName) -> Result<Option<Vec<Tag>>, Problem> {
    let lists = request.http.headers().get_all(&name).map(|list| list.to_str().unwrap_or_default());
    let tags = lists.flat_map(|list| list.split(',')).map(|tag| {
        let tag = tag.trim().trim_start_matches("W/");
        match tag.strip_prefix('"').and_then(|tag| tag.strip_suffix('"')) {
            Some(quoted) => Some(quoted.parse().map_or(Tag::Other, Tag::Seq)),
            None if tag == "*" => Some(Tag::Any),
            None => tag.parse().ok().map(Tag::Seq),
        }
    });
    let tags: Option<Vec<Tag>> = tags.collect();
    let tags = tags.ok_or_else(|| {
        Problem::bad_request(format!("{name} must be * or an ETag, such as \"42\""))
    })?;
    Ok(Some(tags).filter(|tags| !tags.is_empty()))
}
