//! Several logs on one node.

use serde_json::json;

use crate::{
    backup::import,
    inbound,
    keys::ADMIN,
    records::order,
    support::{
        events::*,
        services::Services,
        site::{Ran, Site},
        until,
    },
};

crate::on_both_backends!(
    streams_have_nothing_in_common_but_the_node,
    each_has_its_own_retention_and_backup,
    an_export_finds_the_streams_without_the_file,
);
crate::on_backend!(embedded: keys_metrics_and_commands_know_streams, a_streams_name_is_checked);
crate::on_backend!(services: a_stream_whose_services_are_killed_holds_up_no_other);

async fn streams_have_nothing_in_common_but_the_node(mut site: Site) {
    let config = r#"
        streams = { logs = {}, billing = {} }
        subscribers.books = { stream = "billing", handler = "audit", bindings = ["*.changed"] }
        alerts.any = { stream = "logs", above = 2, window = "1h" }
    "#;
    let github =
        inbound::CONFIG.replace("inbound.github = {", "inbound.github = { stream = 'logs',");
    let config = [config, &github].concat();
    let mut node = site.configure(&config).node().await;
    let (logs, billing, event) = (node.stream("logs"), node.stream("billing"), app("same id"));
    let mut feed = billing.feed("").await;
    billing.put("/subscribers/w", json!({ "handler": "pull", "filter": {} })).await.expect(201);
    for stream in [&node.stream("main"), &logs, &billing] {
        assert_eq!(stream.store(&event).await["seq"], 1);
    }
    billing.put("/records/order/a%2Fb", order(1)).await.expect(200);
    logs.store(json!([app("b"), {}])).await;
    inbound::github(&node, "1", "{}").await.expect(200);
    feed.read_whole(0, 2).await;
    assert_eq!(logs.wait_for_log(4).await[3]["processed"]["subject"], "any");
    until("the audit", async || billing.pages("/audit?after", "0").await.len() == 1).await;
    let letter = logs.wait_for_letters(1).await.remove(0);
    logs.post(&format!("/dead-letters/{}/replay", letter["id"].as_str().unwrap()), "")
        .await
        .expect(202);
    assert_ne!(logs.wait_for_letters(1).await[0]["id"], letter["id"]);

    assert_eq!(items(&billing.post("/subscribers/w/pull", "").await.json["data"]).len(), 2);
    for path in [
        "/subscribers/w",
        "/subscribers/books",
        "/records/order/a%2Fb",
        "/alerts/any",
        "/streams/other/events",
        "/streams/logs/keys",
    ] {
        node.get(path).await.expect(404);
    }
    assert_eq!(node.stats().await["failedCount"], 0);
    logs.get("/events?wrong=1").await.problem(400, "not a parameter");

    // Out of the file, and back in.
    site.configure("");
    node.restart().await;
    billing.get("/events").await.problem(404, "no such stream");
    site.configure(&config);
    node.restart().await;
    assert_eq!(
        [node.log().await.len(), logs.log().await.len(), billing.log().await.len()],
        [1, 4, 2]
    );
}

async fn each_has_its_own_retention_and_backup(mut site: Site) {
    site.configure("retention = { max_age = '5s', min_age = '5s' }\nstreams.kept = {}\nstreams.brief.retention.max_age = '5s'");
    let node = site.node().await;
    let streams = ["kept", "main", "brief"].map(|name| node.stream(name));
    for stream in &streams {
        stream.store(apps(3)).await;
    }
    for stream in &streams[1..] {
        until("retention", async || stream.log().await.len() == 1).await;
    }
    let kept = streams[0].log().await;
    assert_eq!(kept.len(), 3);

    site.run(&["export"]).await.expect(0, &["lacks the streams brief, kept"]);
    site.run(&["export", "--stream", "other"]).await.expect(78, &["no stream"]);
    let backup = site
        .run(&["export", "--stream", "kept"])
        .await
        .expect(0, &["lacks the streams main, brief"])
        .stdout;
    let mut copy = Site::new(site.kind).await;
    import(&copy, &backup, &[]).await.expect(78, &["no stream \"kept\""]);
    import(copy.configure("streams.kept = {}"), &backup, &[])
        .await
        .expect(0, &["lacks the streams"]);
    let copied = copy.node().await;
    assert_eq!((copied.stream("kept").log().await, copied.log().await), (kept, vec![]));
}

async fn an_export_finds_the_streams_without_the_file(mut site: Site) {
    let mut node = site.configure("streams = { billing = {}, former = {} }").node().await;
    node.stream("billing").store(apps(3)).await;
    site.configure("streams.billing = {}");
    node.restart().await;
    let export = async |arguments: &[&str]| {
        let mut command = site.command_without_file();
        command.arg("export").args(arguments);
        Ran::of(command).await
    };
    let main = export(&[]).await.expect(0, &["lacks the streams billing, former"]).stdout;
    assert!(main.contains(r#""lacksStreams":["billing","former"]"#), "{main}");
    export(&["--stream", "billing"])
        .await
        .expect(0, &["lacks the streams main, former", "up to seq 3"]);
}

async fn keys_metrics_and_commands_know_streams(mut site: Site) {
    let node = site.configure("streams = { a = {}, b = {} }").set("API_KEY", ADMIN).node().await;
    site.set("PORT", node.port);
    let made = site
        .run(&["keys", "create", "k", "--scope", "ingest,read", "--stream", "a"])
        .await
        .expect(0, &[])
        .stdout;
    let client =
        node.with_key(serde_json::from_str::<serde_json::Value>(&made).unwrap()["key"].as_str());
    client.stream("a").store(apps(2)).await;
    for other in [client.clone(), client.stream("main"), client.stream("b")] {
        other.post("/events", app("a")).await.problem(403, "not for this stream");
        other.get("/metrics").await.problem(403, "not for this stream");
    }
    assert_eq!(
        client.get("/streams").await.json,
        json!({ "data": [{ "name": "a", "ready": true }] })
    );
    assert_eq!(
        column(items(&node.get("/streams").await.json["data"]), "/name"),
        json!(["a", "b", "main"])
    );
    node.with_key(None).stream("a").get("/events").await.expect(401);

    let metrics = node.get("/metrics").await;
    let heads: Vec<_> = metrics
        .text()
        .lines()
        .filter(|line| line.contains("throughline_log_head"))
        .skip(2)
        .collect();
    assert_eq!(
        heads,
        [
            r#"throughline_log_head{stream="a"} 2.0"#,
            r#"throughline_log_head{stream="b"} 0.0"#,
            "throughline_log_head 0.0"
        ]
    );
    assert!(!client.stream("a").get("/metrics").await.text().contains(r#"stream="b""#));
    assert_eq!(
        site.run(&["search", "--stream", "a"]).await.expect(0, &[]).stdout.lines().count(),
        2
    );
}

async fn a_streams_name_is_checked(mut site: Site) {
    site.configure(
        r#"
        streams = { "../up" = {}, "Logs" = {}, "a.b" = {}, main = {} }
        subscribers.audit.stream = "other"
        keys.k = { key = "sixteen-characters", scopes = ["read"], streams = ["other"] }
        "#,
    );
    site.run(&[]).await.expect(
        78,
        &[
            "streams.../up",
            "streams.Logs",
            "streams.a.b",
            "streams.main",
            "subscribers.audit.stream",
            "keys.k.streams",
        ],
    );
    assert!(!site.path("data").exists());
}

async fn a_stream_whose_services_are_killed_holds_up_no_other(mut site: Site) {
    let Services { mongo, rabbit } = Services::start().await;
    rabbit.add_vhost("own").await;
    site.set("OWN_MONGO", mongo.uri_through(mongo.port))
        .set("OWN_AMQP", rabbit.url_through(rabbit.port, "own"));
    site.configure("streams.own = { mongo_uri_env = 'OWN_MONGO', amqp_url_env = 'OWN_AMQP' }");
    let mut node = site.node().await;
    let own = node.stream("own");
    own.store(app("before")).await;
    mongo.server.kill();
    rabbit.server.kill();

    // A node that starts meanwhile serves the other stream too.
    for round in 1..=2 {
        until("the outage to show", async || own.get("/readyz").await.status == 503).await;
        own.post("/events", app("refused")).await.expect(503);
        assert!(own.get("/sse?after=99").await.text().contains("retry: 2000"));
        assert_eq!(node.store(app("a")).await["seq"], round);
        assert_eq!(
            node.get("/readyz").await.expect(200),
            json!({ "status": "degraded", "down": ["own"] })
        );
        assert_eq!(node.metric(r#"throughline_ready{stream="own"}"#).await, Some(0.0));
        node.restart().await;
    }
    mongo.server.revive();
    rabbit.server.revive();
    until("the stream to be back", async || own.is_ready().await).await;
    assert_eq!(own.store(app("after")).await["seq"], 2);
}
