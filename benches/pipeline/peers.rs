//! Other logs, on loopback, with the same events and connections as the embedded pipeline.

use std::{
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
    throughput::{self, SINGLES, Shape},
    traffic::{Mix, event},
};

#[derive(Clone, Copy, Debug)]
pub enum Peer {
    /// `XADD`, synced on every write.
    Valkey,
    /// A stream in a file, with message ids.
    JetStream,
    DurableStreams,
}

type Connection = BufReader<TcpStream>;

/// Reads lines up to and including the first that `is_last` accepts.
async fn read_until(connection: &mut Connection, line: &mut String, is_last: fn(&str) -> bool) {
    loop {
        line.clear();
        assert!(connection.read_line(line).await.unwrap() > 0, "the peer has hung up");
        let is_refusal = line.starts_with(['-']) || line.contains(r#""error""#);
        assert!(
            !is_refusal && !line.starts_with("HTTP/1.1 4") && !line.starts_with("HTTP/1.1 5"),
            "{line}"
        );
        if is_last(line) {
            return;
        }
    }
}

impl Peer {
    /// The program is found on the path, unless a variable names it.
    fn start(self, site: &Site, port: u16) -> Process {
        let (variable, program, arguments) = match self {
            Self::Valkey => (
                "VALKEY",
                "valkey-server",
                "--bind 127.0.0.1 --appendonly yes --appendfsync always --save  --dir",
            ),
            Self::JetStream => ("NATS", "nats-server", "--addr 127.0.0.1 --jetstream --store_dir"),
            Self::DurableStreams => {
                ("DURABLE_STREAMS", "durable-streams-server", "--host 127.0.0.1 --data-dir")
            }
        };
        let mut server = Command::new(std::env::var(variable).unwrap_or(program.into()));
        server.args(arguments.split(' ')).arg(site.path("")).args(["--port", &port.to_string()]);
        Process::spawn(server.stdout(Stdio::null()).stderr(Stdio::null()))
    }

    /// What a new connection sends first, which makes the stream and gets one answer.
    fn greeting(self, inbox: usize) -> String {
        let stream = r#"{"name":"log","subjects":["log"],"storage":"file"}"#;
        match self {
            Self::Valkey => self.append(0, inbox),
            Self::JetStream => format!(
                "CONNECT {{\"headers\":true,\"verbose\":false}}\r\nSUB in{inbox} 1\r\n\
                 PUB $JS.API.STREAM.CREATE.log in{inbox} {}\r\n{stream}\r\n",
                stream.len()
            ),
            Self::DurableStreams => http("PUT", ""),
        }
    }

    fn append(self, n: u64, inbox: usize) -> String {
        let (id, text) = event(Mix::Plain, n);
        match self {
            Self::Valkey => {
                let words = ["XADD", "log", "*", "event", &text];
                let words = words.map(|word| format!("${}\r\n{word}\r\n", word.len()));
                format!("*5\r\n{}", words.concat())
            }
            Self::JetStream => {
                let headers = format!("NATS/1.0\r\nNats-Msg-Id: {id}\r\n\r\n");
                let (start, all) = (headers.len(), headers.len() + text.len());
                format!("HPUB log in{inbox} {start} {all}\r\n{headers}{text}\r\n")
            }
            Self::DurableStreams => http("POST", &text),
        }
    }

    fn ends_an_answer(self) -> fn(&str) -> bool {
        match self {
            Self::Valkey => |line| !line.starts_with('$'),
            Self::JetStream => |line| line.starts_with('{'),
            Self::DurableStreams => |line| line == "\r\n",
        }
    }

    /// Events per second. A batch is that many commands, sent before any answer is read.
    pub async fn rate(self, Shape { events, each, connections }: Shape) -> f64 {
        let (site, port) = (Site::embedded(), free_port());
        let _server = self.start(&site, port);
        let mut senders = Vec::new();
        for inbox in 0..connections {
            let connect = async || TcpStream::connect(("127.0.0.1", port)).await.ok();
            let mut connection = BufReader::new(eventually("the peer", connect).await);
            connection.get_ref().set_nodelay(true).unwrap();
            connection.write_all(self.greeting(inbox).as_bytes()).await.unwrap();
            read_until(&mut connection, &mut String::new(), self.ends_an_answer()).await;
            let firsts = (0..events).step_by(each as usize).skip(inbox).step_by(connections);
            let batch = |first| (first..first + each).map(|n| self.append(n, inbox)).collect();
            senders.push((connection, firsts.map(batch).collect::<Vec<String>>()));
        }

        let started = Instant::now();
        join_all(senders.iter_mut().map(async |(connection, requests)| {
            let mut line = String::new();
            for request in requests {
                connection.write_all(request.as_bytes()).await.unwrap();
                for _ in 0..each {
                    read_until(connection, &mut line, self.ends_an_answer()).await;
                }
            }
        }))
        .await;
        events as f64 / started.elapsed().as_secs_f64()
    }
}

fn http(method: &str, body: &str) -> String {
    format!(
        "{method} /log HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/octet-stream\r\n\
         Content-Length: {}\r\n\r\n{body}",
        body.len()
    )
}

pub async fn single_events(report: &mut Report) {
    let ours = throughput::rate(&Site::embedded(), 1, Mix::Plain, SINGLES, report).await;
    report.add("single events, events/s", ours);
    for peer in [Peer::DurableStreams, Peer::Valkey] {
        let theirs = peer.rate(SINGLES).await;
        report.add(format!("{peer:?}, events/s"), theirs);
        report.add(format!("over {peer:?}"), ours / theirs);
    }
}
