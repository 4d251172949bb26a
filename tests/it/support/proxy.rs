//! A TCP proxy on loopback that can cut its connections, or swallow them in silence.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::watch,
};
use tokio_util::{
    sync::CancellationToken,
    task::{AbortOnDropHandle, TaskTracker},
};

#[derive(Clone, Copy, Default, PartialEq)]
enum Mode {
    #[default]
    Open,
    Refusing,
    Silent,
}

/// What becomes of the connections made since the last fault.
#[derive(Clone, Default)]
struct Fate {
    mode: Mode,
    cut: CancellationToken,
    silenced: CancellationToken,
}

/// Keeps back a client's next write that holds these bytes.
#[derive(Clone, Default)]
struct Trap {
    bait: Arc<Mutex<Option<&'static [u8]>>>,
    is_holding: watch::Sender<bool>,
    http_requests: Arc<AtomicUsize>,
}

pub struct Proxy {
    pub port: u16,
    trap: Trap,
    fate: Arc<Mutex<Fate>>,
    connections: TaskTracker,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, fate) = (listener.local_addr().unwrap().port(), Arc::<Mutex<Fate>>::default());
        let connections = TaskTracker::new();
        let (current, tracker, trap) = (fate.clone(), connections.clone(), Trap::default());
        let set = trap.clone();
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tracker.spawn(carry(client, target, current.lock().clone(), set.clone()));
            }
        });
        Self { port, trap, fate, connections, _accepting: AbortOnDropHandle::new(accepting) }
    }

    pub fn open_connections(&self) -> usize {
        self.connections.len()
    }

    /// Counts the lines that have begun an HTTP request.
    #[allow(dead_code, reason = "the benchmark uses it")]
    pub fn http_requests(&self) -> usize {
        self.trap.http_requests.load(Relaxed)
    }

    fn change(&self, mode: Mode) -> Fate {
        std::mem::replace(&mut self.fate.lock(), Fate { mode, ..Fate::default() })
    }

    /// Closes every connection, and new ones too until [`Self::restore`].
    pub fn cut(&self) {
        self.change(Mode::Refusing).cut.cancel();
    }

    /// Passes nothing more on any connection, not even its end. Those connections never come
    /// back, as when a firewall has forgotten them.
    pub fn black_hole(&self) {
        self.change(Mode::Silent).silenced.cancel();
    }

    /// Delays the next write to the server that holds `bytes`, and nothing on other connections.
    pub fn hold_next(&self, bytes: &'static [u8]) {
        *self.trap.bait.lock() = Some(bytes);
    }

    pub fn is_holding(&self) -> bool {
        *self.trap.is_holding.borrow()
    }

    pub fn let_go(&self) {
        self.trap.is_holding.send_replace(false);
    }

    /// Lets new connections through.
    pub fn restore(&self) {
        self.fate.lock().mode = Mode::Open;
    }
}

async fn carry(mut client: TcpStream, target: u16, fate: Fate, trap: Trap) -> std::io::Result<()> {
    match fate.mode {
        Mode::Refusing => return Ok(()),
        Mode::Silent => return swallow(client).await,
        Mode::Open => {}
    }
    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::select! {
        ended = pass(&mut client, &mut server, &trap) => ended,
        () = fate.cut.cancelled() => Ok(()),
        () = fate.silenced.cancelled() => tokio::join!(swallow(client), swallow(server)).0,
    }
}

async fn pass(client: &mut TcpStream, server: &mut TcpStream, trap: &Trap) -> std::io::Result<()> {
    let ((mut from_client, mut to_client), (mut from_server, mut to_server)) =
        (client.split(), server.split());
    let requests = async {
        let mut buffer = vec![0; 64 << 10];
        while let count @ 1.. = from_client.read(&mut buffer).await? {
            let request_lines = memchr::memmem::find_iter(&buffer[..count], b" HTTP/1.1\r\n");
            trap.http_requests.fetch_add(request_lines.count(), Relaxed);
            let is_bait = |bait: &mut &[u8]| memchr::memmem::find(&buffer[..count], bait).is_some();
            if trap.bait.lock().take_if(is_bait).is_some() {
                trap.is_holding.send_replace(true);
                let _ = trap.is_holding.subscribe().wait_for(|is_holding| !is_holding).await;
            }
            to_server.write_all(&buffer[..count]).await?;
        }
        to_server.shutdown().await
    };
    let answers = async {
        tokio::io::copy(&mut from_server, &mut to_client).await?;
        to_client.shutdown().await
    };
    tokio::try_join!(requests, answers).map(drop)
}

async fn swallow(mut stream: TcpStream) -> std::io::Result<()> {
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}
