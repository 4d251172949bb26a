//! `GET /streams`.

use actix_web::{get, web::Data};
use futures_util::future::join_all;
use serde::Serialize;
use utoipa::ToSchema;

use super::{
    Overview,
    health::{Work, is_ready_now},
};
use crate::http::{self, Answer, Caller, scope};

#[derive(Serialize, ToSchema)]
struct StreamList<'a> {
    data: Vec<StreamView<'a>>,
}

#[derive(Serialize, ToSchema)]
struct StreamView<'a> {
    name: &'a str,
    /// On this node.
    ready: bool,
}

/// List the streams that the key may use
#[utoipa::path(
    tag = "node",
    security(("key" = ["read"])),
    responses((status = 200, description = "All of them", body = StreamList)),
)]
#[get("/streams")]
pub(super) async fn list_streams(
    caller: Caller<scope::ReadNode>,
    overview: Data<dyn Overview>,
) -> Answer {
    let streams = overview.streams().into_iter().filter(|(name, _)| caller.may_use_stream(name));
    let views = streams.map(async |(name, stream)| StreamView {
        name,
        ready: is_ready_now(stream, Work::All).await,
    });
    http::ok(&StreamList { data: join_all(views).await })
}
