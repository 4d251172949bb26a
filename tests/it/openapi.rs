//! `/openapi.json` is held to the real responses.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{
    inbound,
    records::order,
    support::{client::Reply, events::*, site::Site, until},
};

crate::on_backend!(embedded:
    every_described_answer_is_a_real_one_and_fits_its_schema,
    a_generator_finds_ids_bodies_and_headers,
);

/// Closes each object, so that a member which is not described fails too.
fn close(schema: &mut Value) {
    if schema.get("properties").is_some() {
        schema["additionalProperties"] = false.into();
    }
    match schema {
        Value::Object(members) => members.values_mut().for_each(close),
        Value::Array(items) => items.iter_mut().for_each(close),
        _ => {}
    }
}

/// Makes one object of each `allOf`, whose parts could not be closed one by one.
fn join_parts(schemas: &mut Value) {
    let all = schemas.clone();
    for schema in
        schemas.as_object_mut().unwrap().values_mut().filter(|schema| schema["allOf"].is_array())
    {
        let (mut properties, mut required) = (serde_json::Map::new(), Vec::new());
        for part in items(&schema["allOf"]) {
            let part =
                part["$ref"].as_str().map_or(part, |path| &all[path.rsplit('/').next().unwrap()]);
            properties.extend(part["properties"].as_object().unwrap().clone());
            required.extend(part["required"].as_array().cloned().unwrap_or_default());
        }
        *schema = json!({ "type": "object", "properties": properties, "required": required });
    }
}

async fn every_described_answer_is_a_real_one_and_fits_its_schema(mut site: Site) {
    let node = site
        .set("API_KEY", "a-key-with-every-scope")
        .configure(&format!(
            "{}\nsubscribers.audit.bindings = ['*.changed', 'event.critical.#']\nwebhooks.allowed_networks = ['127.0.0.1']",
            inbound::CONFIG
        ))
        .node()
        .await;
    let mut description = node.get("/openapi.json").await.expect(200);
    join_parts(&mut description["components"]["schemas"]);
    close(&mut description["components"]);
    let mut seen = BTreeSet::new();
    let mut check = |method: &str, path: &str, reply: Reply| {
        let (responses, status) =
            (&description["paths"][path][method]["responses"], reply.status.to_string());
        let response =
            responses.get(&status).or(responses.get("default").filter(|_| reply.status >= 400));
        let content =
            &response.unwrap_or_else(|| panic!("{method} {path} has no {status}"))["content"];
        let media_type = reply.header("content-type").split(';').next().unwrap();
        assert!(
            content.get(media_type).is_some() || (content.is_null() && reply.bytes.is_empty()),
            "{path}: {media_type}"
        );
        if let Some(schema) =
            content[media_type].get("schema").filter(|_| media_type.ends_with("json"))
        {
            let schema = with(schema.clone(), "components", description["components"].clone());
            jsonschema::validate(&schema, &reply.json)
                .unwrap_or_else(|error| panic!("{method} {path}: {error} in {}", reply.json));
        }
        seen.insert(format!("{method} {path} {status}"));
    };

    let alarm = with(critical(), "region", "eu");
    for query in ["", "?wait=true"] {
        for body in [alarm.clone(), json!([app("a"), {}, {}]), json!({})] {
            check("post", "/events", node.post(&format!("/events{query}"), body).await);
        }
    }
    check("post", "/logs", node.post("/logs?wait=true", json!({ "time": "noon" })).await);
    check("options", "/events", node.call(reqwest::Method::OPTIONS, "/events", &[], "").await);
    for body in ["{}", "["] {
        check("post", "/v1/logs", node.post("/v1/logs", body).await);
    }
    let (record, one) = ("/records/{kind}/{id}", "/records/order/1");
    check("put", record, node.put(one, order(1)).await);
    check("get", record, node.get(one).await);
    check("get", record, node.call(reqwest::Method::GET, one, &[("if-none-match", "*")], "").await);
    check("get", "/records/{kind}", node.get("/records/order").await);
    check("delete", record, node.delete(one).await);
    check(
        "get",
        "/events/{id}",
        node.get(&format!("/events/{}", alarm["id"].as_str().unwrap())).await,
    );
    check("get", "/events", node.get("/events?after=99&limit=2").await);
    let (subscriber, at) =
        (|rest| format!("/subscribers/{{name}}{rest}"), |rest| format!("/subscribers/s{rest}"));
    let settings = json!({ "handler": "pull", "filter": { "tag": ["app", "sensor"] }, "after": 0, "retry": {} });
    for _ in 0..2 {
        check("put", &subscriber(""), node.put(&at(""), &settings).await);
    }
    for settle in ["/nack", "/ack"] {
        let pulled = node.post(&at("/pull?wait=30s&limit=1"), "").await;
        let receipt = json!({ "receipt": pulled.json["receipt"] });
        check("post", &subscriber("/pull"), pulled);
        check("post", &subscriber("/extend"), node.post(&at("/extend"), &receipt).await);
        check("post", &subscriber(settle), node.post(&at(settle), receipt).await);
    }
    until("the delivery log", async || {
        items(&node.get(&at("/deliveries")).await.json["data"]).len() == 2
    })
    .await;
    check("get", &subscriber("/deliveries"), node.get(&at("/deliveries")).await);
    for (action, body) in [
        ("/seek", json!({ "after": 0 })),
        ("/skip", json!({ "seq": 1 })),
        ("/resend", json!({ "seq": 1 })),
    ] {
        check("post", &subscriber(action), node.post(&at(action), body).await);
    }
    let webhook = json!({ "handler": "webhook", "ack_timeout": null, "enabled": false, "url": node.url("/healthz") });
    check("patch", &subscriber(""), node.patch(&at(""), webhook).await);
    check("post", &subscriber("/test"), node.post(&at("/test"), "").await);
    check("get", &subscriber(""), node.get(&at("")).await);
    check("delete", &subscriber(""), node.delete(&at("")).await);
    check("post", "/inbound/{name}", inbound::github(&node, "1", "{}").await);
    let made = node.post("/keys", json!({ "name": "k", "scopes": ["read"], "filter": { "type": "a" }, "rate": "1/s", "expiresIn": "1h" })).await;
    let key = format!("/keys/{}", made.json["id"].as_str().unwrap());
    check("post", "/keys", made);
    check("delete", "/keys/{id}", node.delete(&key).await);
    for _ in 0..2 {
        check("put", "/alerts/{name}", node.put("/alerts/a", json!({ "silent_for": "1h" })).await);
    }
    check("get", "/alerts", node.get("/alerts").await);
    check("get", "/alerts/{name}", node.get("/alerts/a").await);
    check("delete", "/alerts/{name}", node.delete("/alerts/a").await);
    check("get", "/counts", node.get("/counts?step=1m&by=type&value=payload.value").await);
    let erasure = |is_dry| json!({ "filter": { "subject": "nobody" }, "dryRun": is_dry });
    check("post", "/erasures", node.post("/erasures", erasure(true)).await);
    let begun = node.post("/erasures", erasure(false)).await;
    let status = format!("/erasures/{}", begun.json["id"].as_str().unwrap());
    check("post", "/erasures", begun);
    until("the erasure", async || node.get(&status).await.json["state"] == "done").await;
    check("get", "/erasures/{id}", node.get(&status).await);
    let letters = node.wait_for_letters(5).await;
    until("the audit", async || node.pages("/audit?after", "0").await.len() == 3).await;
    for (path, operations) in description["paths"].as_object().unwrap() {
        if operations.get("get").is_some()
            && !path.contains('{')
            && !["/ws", "/sse"].contains(&&**path)
        {
            check("get", path, node.get(path).await);
        }
    }
    for name in ["main.js", "styles/base.css", "logo.svg"] {
        check("get", "/assets/{name}", node.get(&format!("/assets/{name}")).await);
    }
    let letter = |index: usize| format!("/dead-letters/{}", letters[index]["id"].as_str().unwrap());
    check("get", "/dead-letters/count", node.get("/dead-letters/count").await);
    check("delete", "/dead-letters/{id}", node.delete(&letter(0)).await);
    check("post", "/dead-letters/{id}/replay", node.post(&(letter(1) + "/replay"), "").await);
    check(
        "post",
        "/dead-letters/replay",
        node.post("/dead-letters/replay?reason=invalid", "").await,
    );

    check("delete", "/dead-letters", node.delete("/dead-letters?reason=invalid").await);

    site.refuse_source(Some("poison")).await;
    check("post", "/logs", node.post("/logs?wait=true&source=poison", "{}\n7").await);

    // The two streams never end, and have tests of their own.
    seen.extend(["get /ws 101".into(), "get /sse 200".into()]);
    for (path, operations) in description["paths"].as_object().unwrap() {
        for (method, operation) in operations.as_object().unwrap() {
            for status in operation["responses"]
                .as_object()
                .unwrap()
                .keys()
                .filter(|status| *status != "default")
            {
                assert!(
                    seen.contains(&format!("{method} {path} {status}")),
                    "{method} {path} {status} was not tried"
                );
            }
        }
    }
}

async fn a_generator_finds_ids_bodies_and_headers(site: Site) {
    let description = site.node().await.get("/openapi.json").await.expect(200);
    let (paths, mut ids) = (description["paths"].as_object().unwrap(), BTreeSet::new());
    for operation in paths.values().flat_map(|path| path.as_object().unwrap().values()) {
        assert!(ids.insert(operation["operationId"].as_str().unwrap()), "{operation}");
    }
    assert_eq!(paths.keys().filter(|path| path.starts_with("/assets/")).count(), 1);

    let body = |path: &str, method: &str| {
        let schema = &paths[path][method]["requestBody"]["content"]["application/json"]["schema"];
        let schema = with(schema.clone(), "components", description["components"].clone());
        jsonschema::validator_for(&schema).unwrap()
    };
    let events = body("/events", "post");
    assert!(events.is_valid(&with(app("a"), "region", "eu")) && events.is_valid(&apps(2)));
    assert!(!events.is_valid(&without(app("a"), "type")));
    assert!(body("/logs", "post").is_valid(&json!([{ "msg": "hello" }])));
    assert!(body("/records/{kind}/{id}", "put").is_valid(&order(1)));

    for (path, method, header) in [
        ("/events", "post", "Idempotency-Key"),
        ("/logs", "post", "traceparent"),
        ("/records/{kind}/{id}", "put", "If-Match"),
        ("/sse", "get", "Last-Event-ID"),
    ] {
        let parameters = items(&paths[path][method]["parameters"]);
        assert!(parameters.iter().any(|p| p["name"] == header && p["in"] == "header"), "{header}");
    }
}
