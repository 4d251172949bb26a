//! `/openapi.json`, made from the routes and from the types that they answer with.

use std::{collections::BTreeMap, sync::Arc};

use actix_web::http::Method;
use serde_json::{Value, json};
use utoipa::openapi::{RefOr, Schema};

use super::{
    Access, Answer, Problem, Request, Route,
    route::{Content, Describe, describe},
};

type Schemas = Vec<(String, RefOr<Schema>)>;

/// The route that describes `routes`, and itself.
pub(super) fn route(routes: &[Route]) -> Route {
    let serving = |document: Value| {
        Route::new((Method::GET, "/openapi.json"), Access::Public, &Arc::new(document), serve)
            .summary("This description")
            .answers_with(200, &["application/json"])
    };
    let (mut schemas, mut paths) = (Schemas::new(), json!({}));
    for route in routes.iter().chain([&serving(Value::Null)]) {
        paths[route.path][route.method.as_str().to_lowercase()] = operation(route, &mut schemas);
    }
    serving(json!({
        "openapi": "3.1.0",
        "info": {
            "title": "Throughline",
            "version": env!("CARGO_PKG_VERSION"),
            "description": env!("CARGO_PKG_DESCRIPTION"),
        },
        "paths": paths,
        "components": {
            "schemas": BTreeMap::from_iter(schemas),
            "securitySchemes": { "key": { "type": "http", "scheme": "bearer" } },
        },
    }))
}

async fn serve(document: Arc<Value>, _: Request) -> Answer {
    super::ok(&*document)
}

fn operation(route: &Route, schemas: &mut Schemas) -> Value {
    let mut typed = |media_type: &str, describe: Describe| json!({ media_type: { "schema": { "$ref": format!("#/components/schemas/{}", describe(schemas)) } } });
    let untyped =
        |media_types: &[&str]| Value::from_iter(media_types.iter().map(|name| (*name, json!({}))));

    let problem = typed("application/problem+json", describe::<Problem>);
    let mut responses = json!({ "default": { "description": "A problem", "content": problem } });
    for (status, content) in &route.answers {
        let content = match content {
            Content::Json(describe) => typed("application/json", *describe),
            Content::Other(media_types) => untyped(media_types),
        };
        let reason =
            actix_web::http::StatusCode::from_u16(*status).ok().and_then(|s| s.canonical_reason());
        responses[status.to_string()] = json!({ "description": reason, "content": content });
    }

    let in_path = route.path.split('/').filter_map(|segment| {
        let name = segment.strip_prefix('{')?.strip_suffix('}')?;
        Some(
            json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }),
        )
    });
    let in_query = route.params.iter().map(|param| {
        let schema = match param.kind {
            "array" => json!({ "type": "array", "items": { "type": "string" } }),
            kind => json!({ "type": kind }),
        };
        json!({ "name": param.name, "in": "query", "description": param.wanted, "schema": schema })
    });
    let mut operation = json!({
        "summary": route.summary,
        "parameters": Value::from_iter(in_path.chain(in_query)),
        "responses": responses,
        "security": match route.access {
            Access::Public => json!([]),
            Access::Needs(scope) => json!([{ "key": [scope.as_str()] }]),
        },
    });
    if !route.accepts.is_empty() {
        operation["requestBody"] = json!({ "content": untyped(route.accepts) });
    }
    operation
}
