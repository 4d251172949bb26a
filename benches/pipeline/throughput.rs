//! Events per second, from the first POST until the feed and the relay have them all.

use futures_util::future::join_all;
use serde_json::json;

use crate::{
    bare,
    report::{Report, processor_time},
    support::{
        services::Services,
        site::{Kind, Site},
    },
    traffic::{Mix, drive, requests},
};

#[derive(Clone, Copy)]
pub struct Shape {
    pub events: u64,
    pub each: u64,
    pub connections: usize,
}

pub const BATCHES: Shape = Shape { events: 400_000, each: 500, connections: 4 };
pub const SINGLES: Shape = Shape { events: 200_000, each: 1, connections: 64 };

pub async fn rate(site: &Site, nodes: usize, mix: Mix, shape: Shape, report: &mut Report) -> f64 {
    let requests = requests(mix, 0..shape.events, shape.each);
    let nodes = join_all((0..nodes).map(|_| site.node())).await;
    report.add("memory when idle, MiB", nodes[0].process.memory("VmRSS"));
    let mut groups = vec![("Throughline", Some(nodes[0].process.id()))];
    if site.kind == Kind::Services {
        let Services { mongo, rabbit } = Services::shared().await;
        groups.extend([("MongoDB", mongo.server.group()), ("RabbitMQ", rabbit.server.group())]);
    }
    let groups: Vec<_> = groups
        .into_iter()
        .filter_map(|(name, group)| Some((name, group?, processor_time(group?))))
        .collect();
    let rate = drive(&nodes, &requests, shape.events, shape.connections).await;
    report.add("memory at its peak, MiB", nodes[0].process.memory("VmHWM"));
    for (name, group, before) in groups {
        report.add(
            format!("processor time in {name}, µs per event"),
            (processor_time(group) - before) * 1e6 / shape.events as f64,
        );
    }
    rate
}

pub async fn over_the_ceiling(kind: Kind, shape: Shape, report: &mut Report) {
    let ceiling = bare::ceiling(kind, shape.events).await;
    let rate = rate(&Site::new(kind).await, 1, Mix::BuiltIn, shape, report).await;
    report.add("ceiling, events/s", ceiling);
    report.add("pipeline, events/s", rate);
    report.add("pipeline over ceiling", rate / ceiling);
}

async fn plain_rate(site: &Site, nodes: usize, mix: Mix, connections: usize) -> f64 {
    rate(
        site,
        nodes,
        mix,
        Shape { events: 200_000, connections, ..BATCHES },
        &mut Report::default(),
    )
    .await
}

pub async fn declared(kind: Kind, report: &mut Report) {
    let built_in = plain_rate(&Site::new(kind).await, 1, Mix::BuiltIn, 4).await;
    let mut site = Site::new(kind).await;
    let schema = json!({
        "type": "object",
        "required": ["service", "status", "seconds"],
        "properties": {
            "service": { "type": "string", "minLength": 1 },
            "status": { "enum": ["passed", "failed"] },
            "seconds": { "type": "integer", "minimum": 0 },
            "region": { "type": "string" },
        },
    });
    site.write("deploy.json", schema.to_string());
    site.configure(
        r#"
        types.deploy.schema = "deploy.json"
        rules = [
          { when = 'event.type == "deploy" && event.payload.status == "failed"', classification = "critical", tags = ["on-call"] },
          { when = 'event.payload.seconds > 280', classification = "warning" },
          { when = 'event.payload.region.startsWith("us-")', tags = ["us"] },
          { when = 'event.payload.service in ["billing", "auth"]', tags = ["core"] },
          { when = 'has(event.payload.rollback) && event.source == "ci"', classification = "warning" },
        ]
        "#,
    );
    let declared = plain_rate(&site, 1, Mix::Declared, 4).await;
    report.add("built-in types, events/s", built_in);
    report.add("a declared type with a schema and five rules, events/s", declared);
    report.add("declared over built-in", declared / built_in);
}

/// Single events under `API_KEY`, and then under one of 10,000 stored keys, each with a filter.
pub async fn many_keys(kind: Kind, report: &mut Report) {
    const EVENTS: u64 = 100_000;
    let mut rates = Vec::new();
    for keys in [0, 10_000] {
        let mut site = Site::new(kind).await;
        let node = site.set("API_KEY", "a-key-with-every-scope").node().await;
        let mut sender = node.clone();
        for n in 0..keys {
            let filter = json!({ "subject": format!("user-{n}") });
            node.new_key(json!({ "name": format!("k{n}"), "scopes": ["read"], "filter": filter }))
                .await;
        }
        if keys > 0 {
            sender = node.new_key(json!({ "name": "sender", "scopes": ["ingest"] })).await.0;
        }
        let header = format!("\r\nAuthorization: Bearer {}\r\n", sender.key.unwrap());
        let with_key =
            |request| String::from_utf8(request).unwrap().replacen("\r\n", &header, 1).into_bytes();
        let requests: Vec<_> =
            requests(Mix::BuiltIn, 0..EVENTS, 1).into_iter().map(with_key).collect();
        rates.push(drive(&[node], &requests, EVENTS, SINGLES.connections).await);
    }
    report.add("with 10,000 stored keys, events/s", rates[1]);
    report.add("over none", rates[1] / rates[0]);
}

pub async fn logs(kind: Kind, report: &mut Report) {
    let events = plain_rate(&Site::new(kind).await, 1, Mix::BuiltIn, 4).await;
    let logs = plain_rate(&Site::new(kind).await, 1, Mix::Pino, 4).await;
    report.add("/events, events/s", events);
    report.add("/logs, lines/s", logs);
    report.add("/logs over /events", logs / events);
}

pub async fn three_nodes(report: &mut Report) {
    let one = plain_rate(&Site::new(Kind::Services).await, 1, Mix::BuiltIn, 6).await;
    let three = plain_rate(&Site::new(Kind::Services).await, 3, Mix::BuiltIn, 6).await;
    report.add("one node, events/s", one);
    report.add("three nodes, events/s", three);
    report.add("three over one", three / one);
}
