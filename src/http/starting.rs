//! Answers on the node's port while a restore keeps the node from serving, so that a liveness probe
//! does not end the restore.

use std::{io, net::TcpListener};

use actix_web::{App, HttpRequest, HttpServer, web};
use serde_json::json;

use super::{Answer, Problem, ok};

/// Runs `start`, and answers on `listener` until it is done.
pub async fn answer_during<T>(
    listener: TcpListener,
    start: impl Future<Output = T>,
) -> io::Result<T> {
    let server = HttpServer::new(|| App::new().default_service(web::to(answer)))
        .workers(1)
        .disable_signals()
        .listen(listener)?
        .run();
    let (handle, serving) = (server.handle(), tokio::spawn(server));
    let started = start.await;
    handle.stop(false).await;
    serving.await??;
    Ok(started)
}

async fn answer(request: HttpRequest) -> Answer {
    match request.path() {
        "/healthz" => ok(&json!({ "status": "ok" })),
        _ => Err(Problem::unavailable("starting: this node is checking or restoring its backup")),
    }
}
