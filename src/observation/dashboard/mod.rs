//! The dashboard's files, which are built into the binary.

use actix_web::{HttpResponse, get, http::header, web::Path};
use rust_embed::Embed;

use crate::http::{Answer, Problem};

/// Nothing inline runs, and nothing is loaded from elsewhere.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

#[derive(Embed)]
#[folder = "src/observation/dashboard/assets"]
struct Assets;

/// The dashboard
#[utoipa::path(
    tag = "dashboard",
    responses((status = 200, description = "The page", body = String, content_type = "text/html")),
)]
#[get("/")]
pub(super) async fn get_dashboard() -> Answer {
    serve("index.html")
}

/// A script, style sheet or image of the dashboard
#[utoipa::path(
    tag = "dashboard",
    params(("name" = String, Path)),
    responses((
        status = 200,
        description = "The file",
        content((String = "text/javascript"), (String = "text/css"), (String = "image/svg+xml")),
    )),
)]
#[get("/assets/{name:.*}")]
pub(super) async fn get_dashboard_asset(name: Path<String>) -> Answer {
    serve(&name)
}

fn serve(name: &str) -> Answer {
    let file = Assets::get(name).ok_or_else(|| Problem::not_found("there is no such file"))?;
    Ok(HttpResponse::Ok()
        .content_type(format!("{}; charset=utf-8", file.metadata.mimetype()))
        .insert_header((header::CONTENT_SECURITY_POLICY, POLICY))
        .insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .insert_header((header::REFERRER_POLICY, "no-referrer"))
        .insert_header((header::CACHE_CONTROL, "no-cache"))
        .body(file.data))
}
