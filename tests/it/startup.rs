//! Configuration, and what stops a start.

use lapin::options::QueueDeclareOptions;

use reqwest::Method;
use secrecy::ExposeSecret;
use serde_json::{Value, json};

use crate::support::{
    events::*,
    node::Node,
    process::{Signal, free_port},
    proxy::Proxy,
    receiver::Receiver,
    services::{Mongo, Provider, Services},
    site::{Ran, Site},
    until,
};

crate::on_backend!(embedded:
    a_wrong_variable_is_named,
    every_fault_of_a_file_is_told_at_once_and_no_secret_is,
    a_missing_or_broken_file_is_named,
    the_environment_overrides_the_file_and_stays_text,
    a_taken_port_or_folder_is_exit_1,
    sigint_stops_as_cleanly_as_sigterm,
    sighup_drains_the_node_unless_it_was_started_to_ignore_it,
    an_exchange_that_has_no_effect_is_named,
    a_host_with_no_ca_bundle_serves_and_sends_plain_http,
);
crate::on_backend!(services:
    a_service_that_is_not_up_yet_is_waited_for_and_then_exit_1,
    a_standalone_mongod_stops_the_start_with_the_fix,
    a_wrong_password_stops_the_start_and_is_not_shown,
    a_queue_with_other_arguments_stops_the_start_with_the_fix,
    any_address_of_several_will_do,
    a_limit_of_rabbitmq_holds_up_only_the_stream_that_meets_it,
);

async fn a_wrong_variable_is_named(site: Site) {
    for (name, value, told) in [
        (
            "WORKER_PREFETCH",
            "many",
            "worker.prefetch (from WORKER_PREFETCH): must be a whole number",
        ),
        ("WORKER_PREFETCH", "0", "worker.prefetch (from WORKER_PREFETCH)"),
        ("OUTBOX_POLL_MS", "0", "outbox.poll_ms (from OUTBOX_POLL_MS)"),
        ("PORT", "70000", "http.port (from PORT)"),
        ("LOG_LEVEL", "loud", "log.level (from LOG_LEVEL)"),
        ("HOST", "0.0.0.0", "set API_KEY"),
        ("API_KEY", "short", "http.api_key (from API_KEY): must be at least 16"),
        ("MONGO_URI", "mongodb://127.0.0.1:1", "broker.amqp_url (AMQP_URL): is missing"),
        ("BACKEND", "services", "storage.mongo_uri (MONGO_URI): is missing"),
        (
            "THROUGHLINE__WORKER__PREFECH",
            "1",
            "worker.prefech (from THROUGHLINE__WORKER__PREFECH): is not a setting",
        ),
        (
            "THROUGHLINE__RETENTION__MAX_AGE",
            "30",
            "retention.max_age (from THROUGHLINE__RETENTION__MAX_AGE): must be a duration",
        ),
        (
            "THROUGHLINE__RETENTION__MAX_BYTES",
            "lots",
            "retention.max_bytes (from THROUGHLINE__RETENTION__MAX_BYTES): must be a byte size",
        ),
    ] {
        let mut command = site.command();
        command.env(name, value);
        Ran::of(command).await.expect(78, &[told]);
    }
    assert!(!site.path("data").exists());
}

async fn every_fault_of_a_file_is_told_at_once_and_no_secret_is(mut site: Site) {
    site.write("broken.json", r#"{"type": 7}"#);
    site.write("remote.json", r#"{"$ref": "https://schemas.invalid/a.json"}"#);
    site.set("HOOK_SECRET", "hunter2")
        .set("AMQP_URL", "guest:hunter2@x")
        .set("MONGO_URI", "mongodb://u:hunter2@@x/?y");
    site.configure(
        r#"
        htp = { port = 1 }
        http = { api_key = 1234567890123456789, allowed_origins = ["https://app.example/"] }
        limits = { depth = "deep", backlog = 0 }
        types = { "com.example.*" = { schema = "broken.json" }, remote = { schema = "remote.json" }, record = {} }
        records = { Order = {}, invoice = { exchange = "facts", schema = "absent.json" } }
        keys.none = { key_env = "UNSET", scopes = [] }
        rules = [{ when = "true", classification = "urgent" }, { when = "event.type ==\n&& x", tags = ["t"] }]
        [subscribers]
        idle = { handler = "log" }
        odd = { handler = "email", bindings = ["*"] }
        hook = { handler = "webhook", bindings = ["order*"], url = "ftp://hunter2", secret_env = "HOOK_SECRET", body = "{" }
        "#,
    );
    let settings = [
        "htp",
        "http.api_key",
        "http.allowed_origins",
        "limits.depth",
        "limits.backlog",
        "types.com.example.*.schema",
        "types.remote.schema",
        "types.record",
        "records.Order",
        "records.invoice.exchange",
        "records.invoice.schema",
        "keys.none.key_env",
        "keys.none.scopes",
        "rules.0.classification",
        "rules.1.when",
        "subscribers.idle.bindings",
        "subscribers.odd.handler",
        "subscribers.hook.bindings",
        "subscribers.hook.url",
        "subscribers.hook.secret_env",
        "subscribers.hook.body",
    ];
    let ran = site.run(&[]).await.expect(
        78,
        &["at line 2, column 1", "binds nothing", "(from MONGO_URI)", "(from AMQP_URL)"],
    );
    for setting in settings {
        let named = format!("  {setting} (from {})", site.path("throughline.toml").display());
        assert_eq!(ran.stderr.matches(&named).count(), 1, "{setting} in {}", ran.stderr);
    }
    assert!(
        !ran.stderr.contains("hunter2") && !ran.stderr.contains("1234567890"),
        "{}",
        ran.stderr
    );
}

async fn a_missing_or_broken_file_is_named(mut site: Site) {
    let ran = site.configure("[http]\napi_key = hunter2hunter2hunter2").run(&[]).await;
    assert!(!ran.expect(78, &["throughline.toml", "line 2"]).stderr.contains("hunter2"));
    std::fs::remove_file(site.path("throughline.toml")).unwrap();
    site.run(&[]).await.expect(78, &["--config", "throughline.toml", "cannot be read"]);
}

async fn the_environment_overrides_the_file_and_stays_text(mut site: Site) {
    site.configure("\u{feff}worker.prefetch = 5\r\noutbox.poll_ms = 7\r\n");
    site.set("WORKER_PREFETCH", 9).set("API_KEY", "0123456789012345").set("MONGO_URI", "");
    site.set("THROUGHLINE_PORT", "tcp://kubernetes")
        .set("THROUGHLINE__SUBSCRIBERS__AUDIT__ENABLED", false);
    let config =
        site.set("THROUGHLINE__HTTP__ALLOWED_ORIGINS", r#"["https://app.example"]"#).setup().config;
    assert_eq!((config.settings.worker.prefetch, config.settings.outbox.poll_ms), (Some(9), 7));
    assert_eq!(config.keys[0].secret.expose_secret(), "0123456789012345");
    assert_eq!(config.settings.http.allowed_origins, ["https://app.example"]);
    assert_eq!(config.subscribers.len(), 1);
}

async fn a_taken_port_or_folder_is_exit_1(site: Site) {
    let node = site.node().await;
    site.run(&[]).await.expect(1, &["another Throughline is using"]);
    Site::embedded().set("PORT", node.port).run(&[]).await.expect(1, &["cannot listen", "PORT"]);
}

async fn sigint_stops_as_cleanly_as_sigterm(site: Site) {
    let mut node = site.node().await;
    assert!(
        node.logged("ready: POST events to")[0]["message"]
            .as_str()
            .unwrap()
            .contains(&node.url("/events"))
    );
    let mut feed = node.feed("").await;
    assert_eq!(node.end(Signal::INT).await, Some(0));
    assert_eq!(feed.news().await, Err(Some(1001)));
}

async fn sighup_drains_the_node_unless_it_was_started_to_ignore_it(site: Site) {
    // The tests may themselves run under nohup, which a shell cannot undo.
    let (binary, mut command) = (site.command(), std::process::Command::new("env"));
    command.arg("--default-signal=HUP").arg(binary.get_program()).args(binary.get_args());
    command.envs(&site.environment);
    let mut node = Node::start(command, &site).await;
    let mut feed = node.feed("").await;
    assert_eq!(node.end(Signal::HUP).await, Some(0));
    assert_eq!(feed.news().await, Err(Some(1001)));

    let node = Node::start(site.command_after("trap '' HUP"), &site).await;
    node.process.signal(Signal::HUP);
    node.store(app("a")).await;
    assert!(node.logged("stopping").is_empty());
}

async fn an_exchange_that_has_no_effect_is_named(mut site: Site) {
    assert_eq!(site.run(&["check"]).await.expect(0, &[]).stderr, "");
    site.configure("records.invoice.exchange = 'invoices'");
    site.run(&["check"]).await.expect(0, &["records.invoice.exchange", "has no effect"]);
    assert_eq!(site.node().await.logged("has no effect").len(), 1);
}

async fn a_service_that_is_not_up_yet_is_waited_for_and_then_exit_1(mut site: Site) {
    let Services { mongo, rabbit } = Services::shared().await;
    let proxies = [Proxy::to(mongo.port).await, Proxy::to(rabbit.port).await];
    site.use_services(
        mongo.uri_through(proxies[0].port),
        rabbit.url_through(proxies[1].port, &site.name),
    );
    for (proxy, service) in proxies.iter().zip(["MongoDB", "RabbitMQ"]) {
        proxy.cut();
        site.configure("lifecycle.start_wait = '0s'")
            .run(&[])
            .await
            .expect(1, &[service, "not reachable"]);
        let mut node = Node::spawn(site.configure("").command(), &site);
        node.wait_for_logged("waiting for a service", 1).await;
        proxy.restore();
        node.wait_until_ready().await;
    }
}

async fn a_standalone_mongod_stops_the_start_with_the_fix(mut site: Site) {
    let standalone = Mongo::launch(Provider::chosen(), &[], Vec::new()).await;
    site.set("MONGO_URI", standalone.uri_through(standalone.port));
    site.run(&[]).await.expect(78, &["standalone", "--replSet", "rs.initiate()"]);
}

async fn a_wrong_password_stops_the_start_and_is_not_shown(site: Site) {
    for (name, right, wrong, told) in [
        ("AMQP_URL", "guest:guest", "guest:hunter2", "password in AMQP_URL"),
        ("MONGO_URI", "//", "//nobody:hunter2@", "authSource in MONGO_URI"),
        ("AMQP_URL", site.name.as_str(), "absent", "vhost in AMQP_URL"),
    ] {
        let mut command = site.command();
        command.env(name, site.environment[name].replace(right, wrong)).env("LOG_LEVEL", "trace");
        let ran = Ran::of(command).await.expect(78, &[told]);
        assert!(!(ran.stdout + &ran.stderr).contains("hunter2"));
    }
}

async fn a_queue_with_other_arguments_stops_the_start_with_the_fix(site: Site) {
    site.amqp()
        .await
        .queue_declare("events.work".into(), QueueDeclareOptions::durable(), Default::default())
        .await
        .unwrap();
    site.run(&[]).await.expect(78, &["events.work", "other arguments", "delete it"]);
}

async fn any_address_of_several_will_do(mut site: Site) {
    let dead = Services::shared().await.rabbit.url_through(free_port(), &site.name);
    site.set("AMQP_URL", format!("{dead}, {}", site.environment["AMQP_URL"]));
    assert_eq!(site.node().await.store(app("a")).await["seq"], 1);
}

async fn a_host_with_no_ca_bundle_serves_and_sends_plain_http(mut site: Site) {
    let (receiver, empty) = (Receiver::start(), site.write("empty.pem", ""));
    site.set("SSL_CERT_FILE", empty).configure(&Receiver::subscriber(receiver.port, "hook", ""));
    let node = site.node().await;
    assert_eq!(node.logged("webhooks cannot use https").len(), 1);
    let events = site.write("events.json", app("a").to_string());
    site.set("PORT", node.port).run(&["send", &events]).await.expect(0, &[]);
    receiver.wait_for_taken("hook", 1).await;
}

async fn a_limit_of_rabbitmq_holds_up_only_the_stream_that_meets_it(mut site: Site) {
    let rabbit = &Services::shared().await.rabbit;
    // One stream has two connections and seven queues.
    for (stream, limit, value) in [("a", "max-queues", 8), ("b", "max-connections", 2)] {
        let path = format!("vhost-limits/{}/{limit}", site.name);
        rabbit.manage(Method::PUT, &path, json!({ "value": value })).await.unwrap();
        let mut node = site.configure(&format!("streams.{stream} = {{}}")).node().await;
        node.store(app("a")).await;
        node.stream(stream).post("/events", app("a")).await.expect(503);
        let output = node.output();
        assert!(output.contains("Raise that limit") && !output.contains("delete it"), "{output}");

        rabbit.manage(Method::DELETE, &path, Value::Null).await.unwrap();
        until("the stream", async || node.stream(stream).is_ready().await).await;
        node.stop().await;
    }
}
