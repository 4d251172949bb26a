//! From bytes on the wire to text, within the limits.

use std::{
    borrow::Cow,
    io::{self, Read},
    time::Duration,
};

use actix_web::{
    HttpRequest,
    http::{StatusCode, header},
};
use flate2::bufread::{MultiGzDecoder, ZlibDecoder};
use futures_util::StreamExt;
use tokio::time::{Instant, timeout_at};

use super::{Budget, Lease, Stop, budget::Arriving};
use crate::{
    config::Limits,
    event::excerpt,
    http::{Problem, Request},
};

/// The least rate, in bytes a second, that a sender must keep up.
const LEAST_RATE: f64 = 4096.0;
/// At this rate, the largest request arrives within about two minutes.
const FAST_RATE: f64 = 262_144.0;
/// Less than a connection's own buffer, and enough to tell how fast its sender is.
const UNCOUNTED_BYTES: usize = 32 << 10;
/// What a compressed body usually grows by.
const INFLATION: usize = 12;

#[derive(Clone, Copy, PartialEq)]
enum Encoding {
    Identity,
    Gzip,
    Deflate,
    Zstd,
}

/// A body as it was sent.
pub(super) struct Upload {
    bytes: Vec<u8>,
    encoding: Encoding,
}

impl Upload {
    pub async fn receive(
        request: &mut Request,
        budget: &Budget,
        limits: &Limits,
        growth: usize,
    ) -> Result<(Self, Lease), Problem> {
        let encoding = encoding(request)?;
        let growth = if encoding == Encoding::Identity { growth } else { growth * INFLATION };
        let declared =
            request.header(header::CONTENT_LENGTH).and_then(|length| length.parse().ok());
        budget.check_size(declared.unwrap_or(0))?;

        let (mut bytes, mut held) = (Vec::new(), Arriving::default());
        let (mut started, mut deadline) = (Instant::now(), Instant::now() + limits.body_timeout);
        while let Some(chunk) = timeout_at(deadline, request.body.next()).await.map_err(too_slow)? {
            let chunk =
                chunk.map_err(|e| Problem::bad_request(format!("the body is cut short: {e}")))?;
            let (filled, now) = (bytes.len() + chunk.len(), Instant::now());
            budget.check_size(filled)?;
            let earned = Duration::from_secs_f64(chunk.len() as f64 / LEAST_RATE);
            deadline = (deadline + earned).min(now + limits.body_timeout);
            if declared != Some(filled) && filled > UNCOUNTED_BYTES {
                let is_fast = (now - started).as_secs_f64() < 0.1 + filled as f64 / FAST_RATE;
                budget.cover(&mut held, filled, declared.unwrap_or(filled), is_fast).await?;
                // The sender is not to blame for the time that this took.
                (started, deadline) = (started + now.elapsed(), deadline + now.elapsed());
            }
            bytes.extend_from_slice(&chunk);
        }
        let lease = budget.lease(held, bytes.len(), growth).await?;
        Ok((Self { bytes, encoding }, lease))
    }

    /// Never inflates past `room` bytes.
    pub fn decompress(&self, room: usize) -> Result<Cow<'_, [u8]>, Stop> {
        let (sent, mut body) = (self.bytes.as_slice(), Vec::new());
        let mut inflate =
            |decoder: &mut dyn Read| decoder.take(room as u64 + 1).read_to_end(&mut body);
        let length: io::Result<usize> = match self.encoding {
            Encoding::Identity => return Ok(sent.into()),
            Encoding::Gzip => inflate(&mut MultiGzDecoder::new(sent)),
            Encoding::Deflate => {
                let mut decoder = ZlibDecoder::new(sent);
                inflate(&mut decoder).and_then(|length| match decoder.get_ref() {
                    [_, ..] if length <= room => Err(io::Error::other("bytes follow its end")),
                    _ => Ok(length),
                })
            }
            Encoding::Zstd => zstd::Decoder::with_buffer(sent).and_then(|mut d| inflate(&mut d)),
        };
        match length {
            Ok(length) if length > room => Err(Stop::OutOfRoom),
            Ok(_) => Ok(body.into()),
            Err(error) => Err(Problem::bad_request(format!(
                "the body does not match its Content-Encoding: {error}"
            ))
            .into()),
        }
    }
}

fn encoding(request: &Request) -> Result<Encoding, Problem> {
    let name = request.header(header::CONTENT_ENCODING).unwrap_or_default();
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
        format!("the body came at less than {LEAST_RATE} bytes a second (limits.body_timeout)");
    Problem::new(StatusCode::REQUEST_TIMEOUT, detail)
}

/// UTF-8, or what a byte-order mark says.
pub(super) fn text(body: &[u8]) -> Result<Cow<'_, str>, Problem> {
    match encoding_rs::UTF_8.decode(body) {
        (text, _, false) => Ok(text),
        (_, encoding, true) => {
            Err(Problem::bad_request(format!("the body is not valid {} text", encoding.name())))
        }
    }
}

/// The same, but UTF-8 is left unchecked, so that a wrong byte costs only the record that it is in.
pub(super) fn utf8(body: &[u8]) -> Result<Cow<'_, [u8]>, Problem> {
    Ok(match encoding_rs::Encoding::for_bom(body) {
        None => body.into(),
        Some((encoding, mark)) if encoding == encoding_rs::UTF_8 => body[mark..].into(),
        Some(_) => text(body)?.into_owned().into_bytes().into(),
    })
}

/// The request's media type in lower case, without its parameters.
pub(super) fn media_type(request: &HttpRequest) -> String {
    let content_type = request.headers().get(header::CONTENT_TYPE).map(|value| value.as_bytes());
    let content_type = String::from_utf8_lossy(content_type.unwrap_or_default());
    content_type.split(';').next().unwrap_or_default().trim().to_ascii_lowercase()
}
