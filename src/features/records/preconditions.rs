//! Conditional requests. A record's ETag is the seq of the entry that set its value.

use std::future::{Ready, ready};

use actix_web::{FromRequest, HttpRequest, dev::Payload, http::header};
use utoipa::IntoParams;

use crate::{event::Seq, http::Problem};

pub(super) fn etag(seq: Seq) -> (header::HeaderName, String) {
    (header::ETAG, format!("\"{seq}\""))
}

/// The conditional headers. Each check takes the record's seq, or `None` if the record is absent.
#[derive(IntoParams)]
#[into_params(parameter_in = Header)]
pub(super) struct Preconditions {
    /// The ETag that the record must have, or `*` if it must exist
    #[param(rename = "If-Match", value_type = Option<String>, nullable = false)]
    matching: Option<Vec<Tag>>,
    /// An ETag that the record must not have, or `*` if it must be absent
    #[param(rename = "If-None-Match", value_type = Option<String>, nullable = false)]
    not_matching: Option<Vec<Tag>>,
}

enum Tag {
    Any,
    Seq(Seq),
    /// Well-formed, but not an ETag that we issue.
    Other,
}

impl FromRequest for Preconditions {
    type Error = Problem;
    type Future = Ready<Result<Self, Problem>>;

    fn from_request(request: &HttpRequest, _: &mut Payload) -> Self::Future {
        ready(Self::of(request))
    }
}

impl Preconditions {
    fn of(request: &HttpRequest) -> Result<Self, Problem> {
        Ok(Self {
            matching: tags(request, header::IF_MATCH)?,
            not_matching: tags(request, header::IF_NONE_MATCH)?,
        })
    }

    pub fn any(&self) -> bool {
        self.matching.is_some() || self.not_matching.is_some()
    }

    pub fn if_match(&self, current: Option<Seq>) -> bool {
        self.matching.as_ref().is_none_or(|tags| matches_any(tags, current))
    }

    pub fn if_none_match(&self, current: Option<Seq>) -> bool {
        !self.not_matching.as_ref().is_some_and(|tags| matches_any(tags, current))
    }
}

fn matches_any(tags: &[Tag], current: Option<Seq>) -> bool {
    tags.iter().any(|tag| match tag {
        Tag::Any => current.is_some(),
        Tag::Seq(seq) => current == Some(*seq),
        Tag::Other => false,
    })
}

/// Also accepts an unquoted seq, since a shell strips quotes, and a weak tag, since a compressing
/// proxy weakens tags. Anything unreadable is an error: ignoring it would make a conditional write
/// unconditional.
fn tags(request: &HttpRequest, name: header::HeaderName) -> Result<Option<Vec<Tag>>, Problem> {
    let lists = request.headers().get_all(&name).map(|list| list.to_str().unwrap_or_default());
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
