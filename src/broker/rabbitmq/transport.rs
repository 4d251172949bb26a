//! The stream that lapin uses: the socket, then TLS if any, wrapped in [`Sanitized`].
//!
//! lapin takes the type of its stream from its runtime, which is why there is a reactor here.

use std::{
    io::{self, Read, Write},
    net::SocketAddr,
    os::fd::{AsFd, AsRawFd},
    time::{Duration, Instant},
};

use async_rs::{Runtime, Tokio, traits::Reactor, util::RuntimeParts};
use futures_util::{AsyncRead, AsyncWrite, Stream};
use lapin::{
    AsyncTcpStream, Connection, ConnectionProperties,
    tcp::{AMQPUriTcpExt, OwnedTLSConfig},
    uri::AMQPUri,
};

use super::sanitize::Sanitized;

/// `ca` is a private CA, as PEM.
pub(super) async fn connect(
    uri: AMQPUri,
    properties: ConnectionProperties,
    ca: Option<String>,
) -> lapin::Result<Connection> {
    let tokio = Tokio::current();
    let runtime = Runtime::new(RuntimeParts::new(tokio.clone(), SanitizingReactor(tokio.clone())));
    let (plain, tls) = (Runtime::new(tokio), OwnedTLSConfig { identity: None, cert_chain: ca });
    let open = async move |uri: AMQPUri, _| {
        let stream = uri.connect_with_config_async(tls.as_ref(), &plain).await?;
        Ok(AsyncTcpStream::Plain(Sanitized::new(stream)))
    };
    Connection::connector(uri, runtime, open, properties).await
}

#[derive(Clone, Debug)]
struct SanitizingReactor(Tokio);

impl Reactor for SanitizingReactor {
    type TcpStream = Sanitized<AsyncTcpStream<<Tokio as Reactor>::TcpStream>>;
    type Sleep = <Tokio as Reactor>::Sleep;

    fn register<H: Read + Write + AsFd + AsRawFd + Send + 'static>(
        &self,
        socket: H,
    ) -> io::Result<impl AsyncRead + AsyncWrite + Send + Unpin + 'static> {
        self.0.register(socket)
    }

    fn sleep(&self, duration: Duration) -> Self::Sleep {
        self.0.sleep(duration)
    }

    fn interval(&self, period: Duration) -> impl Stream<Item = Instant> + Send + 'static {
        self.0.interval(period)
    }

    fn tcp_connect_addr(
        &self,
        address: SocketAddr,
    ) -> impl Future<Output = io::Result<Self::TcpStream>> + Send + 'static {
        let connecting = self.0.tcp_connect_addr(address);
        async { Ok(Sanitized::new(AsyncTcpStream::Plain(connecting.await?))) }
    }
}
