//! OTLP/HTTP logs, in protobuf and in JSON. Each is answered in kind.

mod payload;
mod walk;

use actix_web::HttpResponse;
use opentelemetry_proto::tonic::collector::logs::v1::{
    ExportLogsPartialSuccess, ExportLogsServiceResponse,
};
use prost::Message;
use serde::Serialize;
use serde_json::json;

use super::{Format, Intake, Stop, body, log_record::Fingerprint};
use crate::{
    http::{Problem, Request},
    ingestion::Taken,
};

#[derive(Clone, Copy)]
pub(in crate::ingestion) enum Otlp {
    Protobuf,
    Json,
}

impl Format for Otlp {
    const GROWTH: usize = 4;

    fn read(&self, bytes: &[u8], intake: &mut Intake<'_>) -> Result<(), Stop> {
        let request = Fingerprint::of(bytes);
        intake.mark_as_batch();
        match self {
            Self::Protobuf => walk::records(bytes, &request, intake),
            Self::Json => {
                let text = body::text(bytes)?;
                let json: &serde_json::value::RawValue =
                    serde_json::from_str(&text).map_err(walk::malformed)?;
                walk::records(json, &request, intake)
            }
        }
    }
}

/// `google.rpc.Status`, whose code OTLP does not use.
#[derive(Message, Serialize)]
struct Status {
    #[prost(string, tag = "2")]
    message: String,
}

const PROTOBUF: &str = "application/x-protobuf";

impl Otlp {
    pub fn of(request: &Request) -> Self {
        if body::media_type(request).ends_with("protobuf") { Self::Protobuf } else { Self::Json }
    }

    pub fn success(self, taken: &Taken) -> HttpResponse {
        let partial_success = taken.rejected.first().map(|first| ExportLogsPartialSuccess {
            rejected_log_records: taken.rejected.len() as i64,
            error_message: format!(
                "kept as dead letters. In record {}, {}",
                first.index, first.refusal
            ),
        });
        let mut head = HttpResponse::Ok();
        match (self, partial_success) {
            (Self::Protobuf, partial_success) => head
                .content_type(PROTOBUF)
                .body(ExportLogsServiceResponse { partial_success }.encode_to_vec()),
            (Self::Json, None) => head.json(json!({})),
            (Self::Json, Some(partial)) => head.json(json!({ "partialSuccess": {
                "rejectedLogRecords": partial.rejected_log_records.to_string(),
                "errorMessage": partial.error_message,
            } })),
        }
    }

    /// OTLP has 400 for all bad data.
    pub fn failure(self, mut problem: Problem) -> HttpResponse {
        if problem.status == 422 {
            problem.status = 400;
        }
        let (mut head, status) = (problem.head(), Status { message: problem.detail });
        match self {
            Self::Protobuf => head.content_type(PROTOBUF).body(status.encode_to_vec()),
            Self::Json => head.json(status),
        }
    }
}
