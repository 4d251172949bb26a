//! The commands that talk to a node.

use std::fs::{self, File};

use serde_json::{Value, json};

use crate::support::{
    events::*,
    eventually,
    process::{Process, Signal},
    site::{Ran, Site},
    until,
};

crate::on_backend!(embedded:
    send_reads_any_layout_and_reports_rejected_lines_by_number,
    send_outlasts_a_crash_without_a_duplicate,
    send_fits_its_batches_to_the_nodes_limits,
    tail_prints_json_lines_and_resumes_by_itself,
    demo_sends_valid_events_of_every_type,
    dead_letters_are_listed_replayed_and_discarded,
    a_missing_key_or_node_is_explained,
);

fn json_lines(text: &str) -> Vec<Value> {
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

async fn send_reads_any_layout_and_reports_rejected_lines_by_number(mut site: Site) {
    let node = site.node().await;
    site.set("PORT", node.port);
    let (good, bad) = (without(app("é"), "id"), without(app("a"), "type"));
    let lines = format!("{good}\r\n\r\n{bad}\r\n{{\"cut\":[\r\n{good}\r\n{good}");
    let utf16: Vec<u8> =
        format!("\u{feff}{lines}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let files: [(Vec<u8>, &str, &[&str]); 7] = [
        (
            format!("[{good},\n{{\"v\":NaN}},{good}]").into(),
            "2 accepted, 1 rejected",
            &["line 2: NaN is not JSON"],
        ),
        (
            lines.clone().into(),
            "3 accepted, 2 rejected",
            &["line 3: /type is required", "line 4: a value that is cut short is not JSON"],
        ),
        (utf16, "3 accepted, 2 rejected", &["line 3: ", "line 4: "]),
        (
            format!("\n{:#}", json!([good, bad, good])).into(),
            "2 accepted, 1 rejected",
            &["line 10: /type"],
        ),
        (
            format!("{good:#}\n{bad:#}\n{good}{good}").into(),
            "3 accepted, 1 rejected",
            &["line 8: /type"],
        ),
        (
            [b"caf\xe9\n", good.to_string().as_bytes()].concat(),
            "1 accepted, 1 rejected",
            &["line 1: the byte 0xE9 is not valid UTF-8"],
        ),
        (
            format!("{bad}\n{bad}").into(),
            "0 accepted, 2 rejected",
            &["line 1: /type", "line 2: /type"],
        ),
    ];
    for (contents, summary, told) in files {
        assert_eq!(
            site.run(&["send", &site.write("events", contents)])
                .await
                .expect(1, told)
                .stdout
                .trim(),
            summary
        );
    }
    let mut from_stdin = site.command();
    from_stdin
        .args(["send", "-"])
        .stdin(File::open(site.write("events", good.to_string())).unwrap());
    assert_eq!(Ran::of(from_stdin).await.expect(0, &[]).stdout, "1 accepted, 0 rejected\n");
    assert!(
        node.wait_for_log(15).await.iter().all(|entry| entry["raw"]["payload"] == good["payload"])
    );
}

async fn send_outlasts_a_crash_without_a_duplicate(mut site: Site) {
    const EVENTS: usize = 20_000;
    let mut node = site.node().await;
    let file = site.write(
        "events",
        (0..EVENTS)
            .map(|n| format!("{}\n", without(app(&n.to_string()), "id")))
            .collect::<String>(),
    );
    let (mut feed, port) = (node.feed("").await, node.port);
    let crash = async {
        feed.read_whole(0, 2001).await;
        node.end(Signal::KILL).await;
        node.revive().await;
    };
    let arguments = ["send", &file];
    let (ran, ()) = tokio::join!(site.set("PORT", port).run(&arguments), crash);
    assert_eq!(ran.expect(0, &[]).stdout, "20000 accepted, 0 rejected\n");
    assert_eq!(node.store(app("last")).await["seq"], EVENTS + 1);
}

async fn send_fits_its_batches_to_the_nodes_limits(mut site: Site) {
    let node = site.configure("limits.request_events = 7").node().await;
    site.run(&["send", "--url", &node.url("/"), &site.write("events", apps(50).to_string())])
        .await
        .expect(0, &[]);
    assert_eq!(
        column(&node.wait_for_log(50).await, "/raw/payload"),
        column(items(&apps(50)), "/payload")
    );
}

async fn tail_prints_json_lines_and_resumes_by_itself(mut site: Site) {
    let mut node = site.set("API_KEY", "a-key-with-every-scope").node().await;
    node.store(json!([critical(), app("a"), critical()])).await;
    let mut command = site.set("PORT", node.port).command();
    command
        .args(["tail", "--after", "1", "--type", "sensor"])
        .stdout(File::create(site.path("out")).unwrap());
    let _tail = Process::spawn(command.stderr(std::process::Stdio::null()));
    let printed = || fs::read_to_string(site.path("out")).unwrap();
    until("the first line", async || printed().ends_with('\n')).await;

    node.end(Signal::KILL).await;
    node.revive().await;
    node.store(json!([app("a"), critical()])).await;
    let lines = eventually("the second line", async || {
        Some(printed()).filter(|text| text.matches('\n').count() == 2)
    })
    .await;
    let log = node.log().await;
    assert_eq!(json_lines(&lines), [log[2].clone(), log[4].clone()]);
}

async fn demo_sends_valid_events_of_every_type(mut site: Site) {
    let node = site.node().await;
    site.set("PORT", node.port)
        .run(&["demo", "--rate", "5000", "--count", "1000"])
        .await
        .expect(0, &[]);
    let stats = node.wait_for_stat("/totalProcessed", 1000).await;
    assert_eq!(
        (stats["eventTypeDistribution"].as_object().unwrap().len(), &stats["failedCount"]),
        (4, &json!(0))
    );
}

async fn dead_letters_are_listed_replayed_and_discarded(mut site: Site) {
    site.refuse_undeclared_types();
    let mut node = site.node().await;
    node.store(Value::from_iter((0..150).map(|_| event("deploy", json!({}))).chain([app("a")])))
        .await;
    let mut letters = node.wait_for_letters(150).await;
    letters.reverse();
    site.set("PORT", node.port).configure("types.deploy = {}");
    node.restart().await;

    let run = async |words: &[&str]| site.run(&[&["dead-letters"], words].concat()).await;
    assert_eq!(json_lines(&run(&["list", "--reason", "invalid"]).await.stdout), letters);
    let id = |index: usize| letters[index]["id"].as_str().unwrap();
    run(&["discard", id(0), id(1)]).await.expect(0, &[]);
    run(&["replay", id(2)]).await.expect(0, &[]);
    run(&["replay", id(2)]).await.expect(1, &["404"]);
    assert_eq!(run(&["replay", "--queue", "events.work"]).await.stdout, "147 replayed\n");
    assert_eq!(node.wait_for_stat("/head", 149).await["failedCount"], 0);
}

async fn a_missing_key_or_node_is_explained(mut site: Site) {
    let mut node = site.set("API_KEY", "a-key-with-every-scope").node().await;
    site.set("PORT", node.port).set("API_KEY", "");
    site.run(&["health"]).await.expect(0, &[]);
    for command in [&["tail"][..], &["demo"], &["dead-letters", "list"]] {
        site.run(command).await.expect(1, &["401", "API_KEY"]);
    }
    node.stop().await;
    for command in ["health", "tail", "demo"] {
        site.run(&[command]).await.expect(1, &["no answer from", &node.url("")]);
    }
}
