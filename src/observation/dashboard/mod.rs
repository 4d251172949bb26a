//! The dashboard's files, which are built into the binary.

use std::sync::Arc;

use actix_web::{
    HttpResponse,
    http::{Method, header},
};

use crate::http::{Access, Answer, Request, Route};

/// Nothing inline runs, and nothing is loaded from elsewhere.
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
                      connect-src 'self'; base-uri 'none'; form-action 'none'; \
                      frame-ancestors 'none'; require-trusted-types-for 'script'";

macro_rules! assets {
    ($($name:literal),* $(,)?) => {
        &[$((concat!("/assets/", $name), include_str!(concat!("assets/", $name)))),*]
    };
}

const PAGE: (&str, &str) = ("/", include_str!("assets/index.html"));
const ASSETS: &[(&str, &str)] = assets![
    "api.js",
    "base.css",
    "chart.js",
    "chevron.svg",
    "dead-letters.js",
    "detail.js",
    "dialogs.js",
    "dom.js",
    "empty-state.js",
    "event-list.js",
    "event-row.js",
    "feed.js",
    "filter-bar.js",
    "filter.js",
    "format.js",
    "health.js",
    "json-text.js",
    "json-view.js",
    "layout.css",
    "letter-item.js",
    "lists.css",
    "logo.svg",
    "main.js",
    "overview.css",
    "overview.js",
    "pipeline.js",
    "rows.js",
    "samples.js",
    "status.js",
    "theme.js",
    "timeline.js",
];

pub(super) fn routes() -> Vec<Route> {
    let route = |&(path, text): &(&'static str, &'static str)| {
        let media_type: &[&str] = match path.rsplit('.').next() {
            Some("js") => &["text/javascript"],
            Some("css") => &["text/css"],
            Some("svg") => &["image/svg+xml"],
            _ => &["text/html"],
        };
        Route::new((Method::GET, path), Access::Public, &Arc::new((media_type[0], text)), serve)
            .summary("The dashboard")
            .answers_with(200, media_type)
    };
    [PAGE].iter().chain(ASSETS).map(route).collect()
}

async fn serve(file: Arc<(&'static str, &'static str)>, _: Request) -> Answer {
    let (media_type, text) = *file;
    Ok(HttpResponse::Ok()
        .content_type(format!("{media_type}; charset=utf-8"))
        .insert_header((header::CONTENT_SECURITY_POLICY, POLICY))
        .insert_header((header::X_CONTENT_TYPE_OPTIONS, "nosniff"))
        .insert_header((header::REFERRER_POLICY, "no-referrer"))
        .insert_header((header::CACHE_CONTROL, "no-cache"))
        .body(text))
}
