//! Keys, scopes, and the rules on Host and Origin.

use std::collections::BTreeSet;

use reqwest::Method;

use crate::support::{events::*, site::Site};

crate::on_backend!(embedded:
    every_route_holds_to_its_rule_for_every_key,
    a_browser_offers_its_key_as_a_subprotocol,
    without_a_key_only_local_hosts_are_served,
    only_our_own_and_listed_origins_are_served,
);

/// Who may call what. A route that is missing here fails the test.
const RULES: [(&str, &[&str]); 6] = [
    (
        "anyone",
        &[
            "GET /",
            "GET /assets/*",
            "GET /healthz",
            "GET /readyz",
            "GET /openapi.json",
            "OPTIONS /events",
            "POST /inbound/{name}",
        ],
    ),
    ("ingest", &["POST /events", "POST /logs", "POST /v1/logs"]),
    ("records", &["PUT /records/{kind}/{id}", "DELETE /records/{kind}/{id}"]),
    (
        "read",
        &[
            "GET /events",
            "GET /events/{id}",
            "GET /streams",
            "GET /counts",
            "GET /latest",
            "GET /alerts",
            "GET /alerts/{name}",
            "GET /ws",
            "GET /sse",
            "GET /records/{kind}",
            "GET /records/{kind}/{id}",
            "GET /stats",
            "GET /metrics",
        ],
    ),
    (
        "consume",
        &[
            "POST /subscribers/{name}/pull",
            "POST /subscribers/{name}/ack",
            "POST /subscribers/{name}/nack",
            "POST /subscribers/{name}/extend",
        ],
    ),
    (
        "admin",
        &[
            "GET /subscribers",
            "GET /subscribers/{name}",
            "PUT /subscribers/{name}",
            "PATCH /subscribers/{name}",
            "DELETE /subscribers/{name}",
            "POST /subscribers/{name}/test",
            "GET /subscribers/{name}/deliveries",
            "POST /subscribers/{name}/resend",
            "POST /subscribers/{name}/skip",
            "POST /subscribers/{name}/seek",
            "PUT /alerts/{name}",
            "DELETE /alerts/{name}",
            "POST /erasures",
            "GET /erasures/{id}",
            "POST /keys",
            "GET /keys",
            "DELETE /keys/{id}",
            "GET /audit",
            "GET /dead-letters",
            "GET /dead-letters/count",
            "DELETE /dead-letters",
            "POST /dead-letters/replay",
            "POST /dead-letters/{id}/replay",
            "DELETE /dead-letters/{id}",
        ],
    ),
];
const KEY: &str = "a-key-with-every-scope";

async fn every_route_holds_to_its_rule_for_every_key(mut site: Site) {
    let scopes = ["ingest", "records", "read", "consume", "admin"];
    let key = |scope: &str| format!("the-secret-key-for-{scope}");
    let mut keys = String::new();
    for scope in scopes {
        keys += &format!("keys.{scope} = {{ key_env = 'KEY_{scope}', scopes = ['{scope}'] }}\n");
        site.set(&format!("KEY_{scope}"), key(scope));
    }
    let node = site.configure(&keys).set("LOG_LEVEL", "trace").node().await;

    let (description, mut walked) = (node.get("/openapi.json").await.expect(200), BTreeSet::new());
    for (path, operations) in description["paths"].as_object().unwrap() {
        for method in operations.as_object().unwrap().keys().map(|method| method.to_uppercase()) {
            let route = format!(
                "{method} {}",
                if path.starts_with("/assets/") { "/assets/*" } else { path }
            );
            let rule = RULES.iter().find(|(_, routes)| routes.contains(&&*route));
            let (needed, _) = rule.unwrap_or_else(|| panic!("{route} has no rule in this test"));
            let described = &operations[method.to_lowercase()]["security"][0]["key"][0];
            assert_eq!(described.as_str().unwrap_or("anyone"), *needed, "{route}");
            for holder in ["nobody", "stranger"].iter().chain(&scopes) {
                let client = node.with_key((*holder != "nobody").then(|| key(holder)).as_deref());
                let path = path.replace("{kind}", "order").replace("{id}", "1");
                let status = client
                    .request(method.parse().unwrap(), &path)
                    .send()
                    .await
                    .unwrap()
                    .status()
                    .as_u16();
                let refusal = match *holder {
                    _ if [*holder, "anyone"].contains(needed) => None,
                    "admin" => None,
                    "nobody" | "stranger" => Some(401),
                    _ => Some(403),
                };
                assert_eq!(
                    Some(status).filter(|status| [401, 403].contains(status)),
                    refusal,
                    "{route} by {holder}"
                );
            }
            walked.insert(route);
        }
    }
    assert_eq!(
        walked,
        RULES.iter().flat_map(|(_, routes)| *routes).map(ToString::to_string).collect()
    );
    assert!(!node.output().contains("the-secret-key"));
}

async fn a_browser_offers_its_key_as_a_subprotocol(mut site: Site) {
    let node = site.set("API_KEY", KEY).node().await;
    let browser = node.with_key(None);
    assert_eq!(browser.post("/events", app("a")).await.header("www-authenticate"), "Bearer");
    assert!(
        browser
            .try_feed("", &[("sec-websocket-protocol", "throughline, key.a-wrong-one")])
            .await
            .is_err()
    );
    let mut feed = browser
        .try_feed("", &[("sec-websocket-protocol", "throughline, key.a-key-with-every-scope")])
        .await
        .unwrap();
    node.post_with("/events", &[("host", "events.example")], app("a").to_string())
        .await
        .expect(202);
    feed.read_whole(0, 1).await;
}

async fn without_a_key_only_local_hosts_are_served(site: Site) {
    let node = site.node().await;
    for (host, status) in [
        ("localhost:3000", 200),
        ("[::1]:1", 200),
        ("127.0.0.1", 200),
        ("evil.example", 403),
        ("localhost.evil.example", 403),
        ("127.0.0.1.evil.example", 403),
    ] {
        assert_eq!(
            node.call(Method::GET, "/events", &[("host", host)], "").await.status,
            status,
            "{host}"
        );
    }
}

async fn only_our_own_and_listed_origins_are_served(mut site: Site) {
    let node = site
        .set("API_KEY", KEY)
        .configure("http.allowed_origins = ['https://app.example']")
        .node()
        .await;
    let post = async |origin: &str| {
        node.post_with("/events", &[("origin", origin)], app("a").to_string()).await
    };
    for origin in [
        "https://evil.example",
        "https://app.example.evil.example",
        "http://app.example",
        "null",
        "http://127.0.0.1:1",
    ] {
        post(origin).await.problem(403, "allowed_origins");
    }
    post(&node.url("")).await.expect(202);
    let listed = post("https://app.example").await;
    assert_eq!(
        (listed.status, listed.header("access-control-allow-origin")),
        (202, "https://app.example")
    );

    let asking = [
        ("origin", "https://app.example"),
        ("access-control-request-method", "PUT"),
        ("access-control-request-headers", "authorization, if-match"),
    ];
    let preflight =
        node.with_key(None).call(Method::OPTIONS, "/records/order/1", &asking, "").await;
    assert!(
        preflight.status == 200
            && preflight.header("access-control-allow-headers").contains("if-match")
    );
    assert!(node.try_feed("", &[("origin", "https://evil.example")]).await.is_err());
    assert!(node.try_feed("", &[("origin", "https://app.example")]).await.is_ok());
    assert_eq!(node.wait_for_log(2).await.len(), 2);
}
