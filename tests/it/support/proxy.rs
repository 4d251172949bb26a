//! A TCP proxy on loopback that can cut its connections, or swallow them in silence.

use std::sync::Arc;

use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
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

pub struct Proxy {
    pub port: u16,
    fate: Arc<Mutex<Fate>>,
    connections: TaskTracker,
    _accepting: AbortOnDropHandle<()>,
}

impl Proxy {
    pub async fn to(target: u16) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (port, fate) = (listener.local_addr().unwrap().port(), Arc::<Mutex<Fate>>::default());
        let connections = TaskTracker::new();
        let (current, tracker) = (fate.clone(), connections.clone());
        let accepting = tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tracker.spawn(carry(client, target, current.lock().clone()));
            }
        });
        Self { port, fate, connections, _accepting: AbortOnDropHandle::new(accepting) }
    }

    pub fn open_connections(&self) -> usize {
        self.connections.len()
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

    /// Lets new connections through.
    pub fn restore(&self) {
        self.fate.lock().mode = Mode::Open;
    }
}

async fn carry(mut client: TcpStream, target: u16, fate: Fate) -> std::io::Result<()> {
    match fate.mode {
        Mode::Refusing => return Ok(()),
        Mode::Silent => return swallow(client).await,
        Mode::Open => {}
    }
    let mut server = TcpStream::connect(("127.0.0.1", target)).await?;
    client.set_nodelay(true)?;
    server.set_nodelay(true)?;
    tokio::select! {
        ended = tokio::io::copy_bidirectional(&mut client, &mut server) => ended.map(drop),
        () = fate.cut.cancelled() => Ok(()),
        () = fate.silenced.cancelled() => tokio::join!(swallow(client), swallow(server)).0,
    }
}

async fn swallow(mut stream: TcpStream) -> std::io::Result<()> {
    tokio::io::copy(&mut stream, &mut tokio::io::sink()).await.map(drop)
}
