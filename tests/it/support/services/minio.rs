//! MinIO, as the object store of a backup.

use futures_util::TryStreamExt;
use object_store::{ObjectStore, ObjectStoreExt, aws::AmazonS3Builder, path::Path};

use super::server::{Provider, Recipe, Server};
use crate::support::{process::free_port, site::Site, until};

const ACCESS_KEY: &str = "test-access-key";
pub const SECRET_KEY: &str = "test-secret-key";
const BUCKET: &str = "backups";

pub struct Minio {
    pub server: Server,
    pub port: u16,
}

impl Minio {
    /// Starts a server that has one empty bucket.
    pub async fn start() -> Self {
        let (provider, port) = (Provider::chosen(), free_port());
        let address = format!("{}:{port}", provider.listen_address());
        let environment = [
            ("MINIO_ROOT_USER", ACCESS_KEY),
            ("MINIO_ROOT_PASSWORD", SECRET_KEY),
            ("MINIO_BROWSER", "off"),
            ("MINIO_UPDATE", "off"),
            ("HOME", "{dir}"),
        ];
        let recipe = Recipe {
            image: ("quay.io/minio/minio", "RELEASE.2025-01-20T14-49-07Z"),
            command: ["minio", "server", "--address", &address, "{dir}/data"]
                .map(Into::into)
                .into(),
            environment: environment.map(|(name, value)| (name, value.into())).into(),
            files: Vec::new(),
            ports: vec![port],
        };
        let server = Server::start(provider, recipe).await;
        until("MinIO to make the bucket", async || {
            let mut curl = tokio::process::Command::new("curl");
            curl.args([
                "-fs",
                "--noproxy",
                "*",
                "-X",
                "PUT",
                "--aws-sigv4",
                "aws:amz:us-east-1:s3",
            ])
            .args(["-H", "x-amz-content-sha256: UNSIGNED-PAYLOAD"])
            .args(["-u", &format!("{ACCESS_KEY}:{SECRET_KEY}")])
            .arg(format!("http://127.0.0.1:{port}/{BUCKET}"));
            curl.output().await.expect("curl on the PATH").status.success()
        })
        .await;
        Self { server, port }
    }

    /// Has the site back up to `prefix`, through `port`. The credentials are always static, so that
    /// the client never asks a cloud's metadata service for any.
    pub fn attach(&self, site: &mut Site, prefix: &str, port: u16) {
        site.set("BACKUP_URL", format!("s3://{BUCKET}/{prefix}"))
            .set("AWS_ACCESS_KEY_ID", ACCESS_KEY)
            .set("AWS_SECRET_ACCESS_KEY", SECRET_KEY)
            .set("AWS_ENDPOINT_URL", format!("http://127.0.0.1:{port}"))
            .set("AWS_ALLOW_HTTP", true);
    }

    /// Returns the name and the content of every object below `prefix`.
    pub async fn objects(&self, prefix: &str) -> Vec<(String, Vec<u8>)> {
        let client = AmazonS3Builder::new()
            .with_bucket_name(BUCKET)
            .with_access_key_id(ACCESS_KEY)
            .with_secret_access_key(SECRET_KEY)
            .with_endpoint(format!("http://127.0.0.1:{}", self.port))
            .with_allow_http(true);
        let client = client.build().unwrap();
        let listed: Vec<_> = client.list(Some(&Path::from(prefix))).try_collect().await.unwrap();
        let mut objects = Vec::new();
        for meta in listed {
            // A running node may have deleted the object since the listing.
            if let Ok(object) = client.get(&meta.location).await {
                objects.push((meta.location.into(), object.bytes().await.unwrap().into()));
            }
        }
        objects
    }
}
