//! Receives, decompresses and decodes request bodies, within the limits.

use std::{
    borrow::Cow,
    future::{Ready, ready},
    io::{self, Read},
    time::Duration,
};

use actix_web::{
    FromRequest, HttpRequest,
    dev::Payload,
    http::{StatusCode, header},
};
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};

use super::{MemoryPermit, Problem, RequestBudget, header_text, request_budget::Arriving};
use crate::event::excerpt;

/// The minimum rate, in bytes per second, that a sender must keep up.
const MIN_RATE: f64 = 4096.0;
/// At this rate, the largest request arrives within about two minutes.
const FAST_RATE: f64 = 262_144.0;
/// The first bytes of a body are not counted against the budget. This is less than a connection's
/// own buffer, and enough to measure the sender's speed.
const UNCOUNTED_BYTES: usize = 32 << 10;
/// The typical compression ratio of a body.
const INFLATION: usize = 12;

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    Identity,
    Gzip,
    Deflate,
    Zstd,
}

/// The extractor for a body that may be large or compressed. Nothing of it has been read yet.
pub struct IncomingBody {
    payload: Payload,
    encoding: Encoding,
    declared_bytes: Option<usize>,
}

/// A body as it was sent.
pub struct Upload {
    bytes: Vec<u8>,
    encoding: Encoding,
}

impl FromRequest for IncomingBody {
    type Error = Problem;
    type Future = Ready<Result<Self, Problem>>;

    fn from_request(request: &HttpRequest, payload: &mut Payload) -> Self::Future {
        let length = header_text(request, header::CONTENT_LENGTH);
        let declared_bytes = length.and_then(|length| length.parse().ok());
        ready(encoding(request).map(|encoding| Self {
            payload: payload.take(),
            encoding,
            declared_bytes,
        }))
    }
}

impl IncomingBody {
    /// `growth` is the memory that the body is likely to need, as a multiple of its decompressed
    /// size.
    pub async fn receive(
        self,
        budget: &RequestBudget,
        growth: usize,
    ) -> Result<(Upload, MemoryPermit), Problem> {
        let Self { mut payload, encoding, declared_bytes: declared } = self;
        let growth = if encoding == Encoding::Identity { growth } else { growth * INFLATION };
        budget.check_size(declared.unwrap_or(0))?;

        let (mut bytes, mut held) = (Vec::new(), Arriving::default());
        let (mut started, mut deadline) = (Instant::now(), Instant::now() + budget.body_timeout);
        while let Some(chunk) = timeout_at(deadline, payload.next()).await.map_err(too_slow)? {
            let chunk =
                chunk.map_err(|e| Problem::bad_request(format!("the body is cut short: {e}")))?;
            let (filled, now) = (bytes.len() + chunk.len(), Instant::now());
            budget.check_size(filled)?;
            let earned = Duration::from_secs_f64(chunk.len() as f64 / MIN_RATE);
            deadline = (deadline + earned).min(now + budget.body_timeout);
            if declared != Some(filled) && filled > UNCOUNTED_BYTES {
                let is_fast = (now - started).as_secs_f64() < 0.1 + filled as f64 / FAST_RATE;
                budget.reserve(&mut held, filled, declared.unwrap_or(filled), is_fast).await?;
                // Time spent waiting for memory does not count against the sender.
                (started, deadline) = (started + now.elapsed(), deadline + now.elapsed());
            }
            bytes.extend_from_slice(&chunk);
        }
        let permit = budget.acquire_for_body(held, bytes.len(), growth).await?;
        Ok((Upload { bytes, encoding }, permit))
    }
}

impl Upload {
    pub fn as_sent(&self) -> &[u8] {
        &self.bytes
    }

    /// Returns `None` if the body would inflate past `max_bytes`.
    pub fn decompress(&self, max_bytes: usize) -> Result<Option<Cow<'_, [u8]>>, Problem> {
        let (sent, mut body) = (self.bytes.as_slice(), Vec::new());
        let mut inflate =
            |decoder: &mut dyn Read| decoder.take(max_bytes as u64 + 1).read_to_end(&mut body);
        let length: io::Result<usize> = match self.encoding {
            Encoding::Identity => return Ok(Some(sent.into())),
            Encoding::Gzip => inflate(&mut MultiGzDecoder::new(sent)),
            Encoding::Deflate => {
                let mut decoder = ZlibDecoder::new(sent);
                inflate(&mut decoder).and_then(|length| match decoder.get_ref() {
                    [_, ..] if length <= max_bytes => Err(io::Error::other("bytes follow its end")),
                    _ => Ok(length),
                })
            }
            Encoding::Zstd => zstd::Decoder::with_buffer(sent).and_then(|mut d| inflate(&mut d)),
        };
        match length {
            Ok(length) => Ok((length <= max_bytes).then(|| body.into())),
            Err(error) => Err(Problem::bad_request(format!(
                "the body does not match its Content-Encoding: {error}"
            ))),
        }
    }
}

fn encoding(request: &HttpRequest) -> Result<Encoding, Problem> {
    let name = header_text(request, header::CONTENT_ENCODING).unwrap_or_default();
    match name.trim().to_ascii_lowercase().as_str() {
        "" | "identity" => Ok(Encoding::Identity),
        "gzip" | "x-gzip" => Ok(Encoding::Gzip),
        "deflate" => Ok(Encoding::Deflate),
        "zstd" => Ok(Encoding::Zstd),
        _ => Err(Problem::new(
            StatusCode::UNSUPPORTED_MEDIA_TYPE,
            format!(
                "the Content-Encoding {:?} is not known: use gzip, deflate or zstd",
                excerpt(name, 60)
            ),
        )),
    }
}

fn too_slow(_: tokio::time::error::Elapsed) -> Problem {
    let detail =
        format!("the body came at less than {MIN_RATE} bytes a second (limits.body_timeout)");
    Problem::new(StatusCode::REQUEST_TIMEOUT, detail)
}

/// Decodes the body as UTF-8, or in the encoding that its byte-order mark names.
pub fn text(body: &[u8]) -> Result<Cow<'_, str>, Problem> {
    match encoding_rs::UTF_8.decode(body) {
        (text, _, false) => Ok(text),
        (_, encoding, true) => {
            Err(Problem::bad_request(format!("the body is not valid {} text", encoding.name())))
        }
    }
}

/// Like [`text`], but UTF-8 is not validated, so that an invalid byte fails only the record that
/// contains it.
pub fn utf8(body: &[u8]) -> Result<Cow<'_, [u8]>, Problem> {
    Ok(match encoding_rs::Encoding::for_bom(body) {
        None => body.into(),
        Some((encoding, mark)) if encoding == encoding_rs::UTF_8 => body[mark..].into(),
        Some(_) => text(body)?.into_owned().into_bytes().into(),
    })
}
