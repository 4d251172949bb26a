//! `/openapi.json` is held to the real responses.

use std::collections::BTreeSet;

use serde_json::{Value, json};

use crate::{
    records::order,
    support::{client::Reply, events::*, site::Site, until},
};

crate::on_backend!(embedded: every_described_answer_is_a_real_one_and_fits_its_schema);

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

async fn every_described_answer_is_a_real_one_and_fits_its_schema(mut site: Site) {
    let node = site
        .configure("subscribers.audit.bindings = ['*.changed', 'event.critical.#']")
        .node()
        .await;
    let mut description = node.get("/openapi.json").await.expect(200);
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
            content.get(media_type).is_some() || (*content == json!({}) && reply.bytes.is_empty()),
            "{path}: {media_type}"
        );
        if let Some(schema) = content[media_type].get("schema") {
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
    let letters = node.wait_for_letters(4).await;
    until("the audit", async || node.pages("/audit?after", "0").await.len() == 3).await;
    for (path, operations) in description["paths"].as_object().unwrap() {
        if operations.get("get").is_some()
            && !path.contains('{')
            && !["/ws", "/sse"].contains(&&**path)
        {
            check("get", path, node.get(path).await);
        }
    }
    let letter = |index: usize| format!("/dead-letters/{}", letters[index]["id"].as_str().unwrap());
    check("delete", "/dead-letters/{id}", node.delete(&letter(0)).await);
    check("post", "/dead-letters/{id}/replay", node.post(&(letter(1) + "/replay"), "").await);
    check(
        "post",
        "/dead-letters/replay",
        node.post("/dead-letters/replay?reason=invalid", "").await,
    );

    check("delete", "/dead-letters", node.delete("/dead-letters?reason=invalid").await);

    let repair = site.fail_appends();
    check("post", "/logs", node.post("/logs?wait=true", "{}\n7").await);
    repair();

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
