//! `XADD` on Valkey, synced on every write, beside the embedded pipeline.

use std::{
    cell::RefCell,
    process::{Command, Stdio},
    time::Instant,
};

use futures_util::future::join_all;
use tokio::{
    io::{AsyncBufReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

use crate::{
    report::Report,
    support::{
        eventually,
        process::{Process, free_port},
        site::Site,
    },
    throughput::{self, BATCHES, SINGLES, Shape},
    traffic::{Mix, event},
};

fn xadd(n: u64) -> String {
    let text = event(Mix::BuiltIn, n).1;
    let words =
        ["XADD", "log", "*", "event", &text].map(|word| format!("${}\r\n{word}\r\n", word.len()));
    format!("*5\r\n{}", words.concat())
}

async fn rate(Shape { events, each, connections }: Shape) -> f64 {
    let (site, port) = (Site::embedded(), free_port());
    let mut server = Command::new(std::env::var("VALKEY").unwrap_or("valkey-server".into()));
    server.args(["--bind", "127.0.0.1", "--port", &port.to_string(), "--save", ""]);
    server.args(["--appendonly", "yes", "--appendfsync", "always", "--dir"]).arg(site.path(""));
    let _server = Process::spawn(server.stdout(Stdio::null()));
    let requests: Vec<String> = (0..events)
        .step_by(each as usize)
        .map(|first| (first..first + each).map(xadd).collect())
        .collect();
    let connect = async || TcpStream::connect(("127.0.0.1", port)).await.ok();
    let connections = join_all((0..connections).map(|_| eventually("Valkey", connect))).await;

    let (unsent, started) = (RefCell::new(requests.iter()), Instant::now());
    let next = || unsent.borrow_mut().next();
    join_all(connections.into_iter().map(async |connection| {
        connection.set_nodelay(true).unwrap();
        let (mut connection, mut answer) = (BufReader::new(connection), String::new());
        while let Some(request) = next() {
            connection.write_all(request.as_bytes()).await.unwrap();
            // Each answer is a line with a length, and one with the id.
            for _ in 0..2 * each {
                answer.clear();
                connection.read_line(&mut answer).await.unwrap();
                assert!(
                    answer.starts_with(|first: char| first == '$' || first.is_ascii_digit()),
                    "{answer}"
                );
            }
        }
    }))
    .await;
    events as f64 / started.elapsed().as_secs_f64()
}

pub async fn beside_the_pipeline(report: &mut Report) {
    for (name, shape) in [("singles", SINGLES), ("batches", BATCHES)] {
        let theirs = rate(shape).await;
        let ours =
            throughput::rate(&Site::embedded(), 1, Mix::BuiltIn, shape, &mut Report::default())
                .await;
        report.add(format!("{name}: Valkey, events/s"), theirs);
        report.add(format!("{name}: the pipeline, events/s"), ours);
        report.add(format!("{name}: the pipeline over Valkey"), ours / theirs);
    }
}
