//! Real MongoDB, RabbitMQ and MinIO servers.

mod minio;
mod mongo;
mod rabbit;
mod server;

use std::sync::LazyLock;

pub use minio::{Minio, SECRET_KEY};
pub use mongo::Mongo;
pub use rabbit::Rabbit;
pub use server::Provider;

pub struct Services {
    pub mongo: Mongo,
    pub rabbit: Rabbit,
}

/// For what must outlive any one test's runtime.
pub static BACKGROUND: LazyLock<tokio::runtime::Runtime> = LazyLock::new(|| {
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap()
});

impl Services {
    /// Servers of the caller's own, to be killed or crippled.
    pub async fn start() -> Self {
        let (mongo, rabbit) = tokio::join!(Mongo::start(&[]), Rabbit::start());
        Self { mongo, rabbit }
    }

    /// The servers that all other tests share, started once a run.
    pub async fn shared() -> &'static Self {
        static SHARED: tokio::sync::OnceCell<Result<Services, String>> =
            tokio::sync::OnceCell::const_new();
        let start = async || {
            tokio::task::spawn_blocking(|| BACKGROUND.block_on(Self::start()))
                .await
                .map_err(|error| error.to_string())
        };
        SHARED.get_or_init(start).await.as_ref().unwrap()
    }
}
