//! Settings that are well-formed, but would destroy data, let anyone in, or never match.

use serde_json::json;

use crate::support::{
    events::*,
    site::{Ran, Site},
};

crate::on_backend!(embedded:
    check_refuses_them_and_says_what_to_write,
    a_new_subscriber_is_held_to_them_and_a_stored_one_is_not,
);

async fn check_refuses_them_and_says_what_to_write(mut site: Site) {
    let hook = |more| format!("[subscribers.h]\nhandler = 'webhook'\nfilter = {{}}\n{more}");
    let with_url = |more| hook(format!("url = 'http://127.0.0.1/'\n{more}"));
    site.set("UNEXPANDED", "$(GH_SECRET)");
    for (settings, setting, advice) in [
        ("retention.max_age = '0s'", "retention.max_age", "leave it out"),
        ("retention.max_age = '1m'", "retention.max_age", "30d"),
        ("retention.max_bytes = 0", "retention.max_bytes", "leave it out"),
        ("retention.max_bytes = 50", "retention.max_bytes", "50GB"),
        ("retention.audit_max_age = '0d'", "retention.audit_max_age", "leave it out"),
        ("retention.dead_letters_max_age = '0s'", "retention.dead_letters_max_age", "leave it out"),
        ("streams.a.retention.max_age = '2m'", "streams.a.retention.max_age", "which is 5m"),
        (
            "inbound.g = { provider = 'github', secret = '${GH_SECRET}' }",
            "inbound.g.secret",
            "secret_env",
        ),
        (
            "inbound.g = { provider = 'slack', secret = ['a', '$SLACK'] }",
            "inbound.g.secret",
            "secret_env",
        ),
        (
            "inbound.g = { provider = 'github', secret_env = 'UNEXPANDED' }",
            "inbound.g.secret_env",
            "not expanded",
        ),
        ("keys.k = { key = '${KEY}', scopes = ['read'] }", "keys.k.key", "key_env"),
        ("http.api_key = '${THE_ADMINISTRATORS_KEY}'", "http.api_key", "variable API_KEY"),
        ("storage.mongo_uri = 'mongodb://u:${PW}@h'", "storage.mongo_uri", "variable MONGO_URI"),
        ("broker.amqp_url = 'amqp://u:$PASSWORD@h'", "broker.amqp_url", "variable AMQP_URL"),
        ("webhooks.proxy = 'http://u:${PW}@h'", "webhooks.proxy", "WEBHOOKS__PROXY"),
        (&hook("url = 'https://h.example/${TOKEN}'".into()), "subscribers.h.url", "url_env"),
        (&with_url("secret = 'whsec_${S}'"), "subscribers.h.secret", "secret_env"),
        (
            &with_url("headers.a = 'Bearer ${T}'"),
            "subscribers.h.headers",
            "SUBSCRIBERS__H__HEADERS",
        ),
        ("storage.data_dir = '~/tl'", "storage.data_dir", "full path"),
        ("storage.data_dir = '$HOME/tl'", "storage.data_dir", "variable DATA_DIR"),
        (
            "rules = [{ when = 'payload.total > 5', tags = ['t'] }]",
            "rules.0.when",
            "begin with event",
        ),
        (
            "alerts.a = { silent_for = '1m', filter.where = 'event.type.lower() == \"a\"' }",
            "alerts.a.filter.where",
            "no such function",
        ),
        ("types.a.subject = 'event.customer'", "types.a.subject", "an event has"),
        (&with_url("body = 'event.payload'"), "subscribers.h.body", "begin with fact"),
    ] {
        let mut command = site.configure(settings).command();
        command.arg("check").env_remove("DATA_DIR");
        let ran = Ran::of(command).await.expect(78, &[]);
        let told = ran.stderr.lines().find(|line| line.starts_with(&format!("  {setting} ")));
        assert!(told.is_some_and(|line| line.contains(advice)), "{settings}: {}", ran.stderr);
    }
    site.configure("retention = { max_age = '5m', max_bytes = '1MB' }");
    site.run(&["check"]).await.expect(0, &[]);
}

async fn a_new_subscriber_is_held_to_them_and_a_stored_one_is_not(site: Site) {
    let node = site.node().await;
    let good = json!({ "handler": "webhook", "filter": {}, "url": "http://127.0.0.1:1/" });
    let mut bad = good.clone();
    (bad["url"], bad["body"]) = (json!("http://127.0.0.1:1/${ID}"), json!("fact.type"));
    bad["filter"]["where"] = json!("event.type.lower() == 'a'");
    node.post("/erasures", json!({ "filter": bad["filter"] }))
        .await
        .problem(422, "no such function");
    let refused = node.put("/subscribers/w", &bad).await.expect(422);
    assert_eq!(
        column(items(&refused["errors"]), "/pointer"),
        json!(["/filter/where", "/url", "/body"])
    );

    node.put("/subscribers/w", good).await.expect(201);
    let stored = json!({ "id": uuid::Uuid::now_v7(), "isFromFile": false, "settings": bad });
    site.set_state("subscriber:w", Some(&stored.to_string())).await;
    assert_eq!(node.get("/subscribers/w").await.expect(200)["body"], "fact.type");
}
