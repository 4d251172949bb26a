//! Opens what an export reads and what an import writes, on either back end.

use std::{
    io::{BufRead, BufWriter, Write},
    sync::Arc,
    time::Duration,
};

use indicatif::ProgressBar;
use tokio::time::timeout;
use uuid::Uuid;

use super::{
    Setup,
    backend::{self, Purpose, Queues},
};
use crate::{
    broker::{
        QueueContents,
        embedded::EmbeddedBroker,
        rabbitmq::{self, Addresses, QueueCount},
        topology::{Bindings, Topology, WORK_QUEUE},
    },
    features::backup::{self, BackupError, Contents, Exported, Header, Spool},
    runtime::outage::OpenError,
    storage::{Store, sqlite::database::Database},
};

/// For asking RabbitMQ what the backup lacks. The backup itself needs no broker.
const CENSUS_TIMEOUT: Duration = Duration::from_secs(10);
/// How much the write-ahead log may grow while an export waits for its reader.
const MAX_LOG_GROWTH: u64 = 4 << 20;

#[derive(Debug, thiserror::Error)]
pub enum TransferError {
    #[error(transparent)]
    Open(#[from] OpenError),
    #[error(transparent)]
    Backup(#[from] BackupError),
}

/// Writes a backup, and also returns warnings about data that it cannot include.
pub async fn export(
    setup: &Setup,
    contents: Contents,
    out: impl Write + Send + 'static,
    progress: &ProgressBar,
) -> Result<(Exported, Vec<String>), TransferError> {
    let (store, queues) = backend::open_store(setup, Purpose::ReadOnly).await?;
    let topology = backend::topology(&setup.config, &Bindings::new());
    match queues {
        Queues::Embedded(database) => {
            let queues = EmbeddedBroker::new(database.clone(), topology);
            let spool = Spool::new(out, has_log_grown(database));
            Ok((export_to(spool, &*store, Some(&queues), contents, progress).await?, Vec::new()))
        }
        Queues::RabbitMq(addresses) => {
            // Count first: a message that is still queued now may be missing from the backup, even
            // if it leaves the queue during the export.
            let warnings = left_in_rabbitmq(addresses, &topology).await;
            Ok((
                export_to(Spool::new(out, || false), &*store, None, contents, progress).await?,
                warnings,
            ))
        }
    }
}

fn has_log_grown(database: Arc<Database>) -> impl Fn() -> bool {
    let tolerated = database.wal_bytes() + MAX_LOG_GROWTH;
    move || database.wal_bytes() > tolerated
}

/// Closes the store before waiting for the reader. The spool exists to make that possible.
async fn export_to(
    mut spool: Spool<impl Fn() -> bool>,
    store: &dyn Store,
    queues: Option<&dyn QueueContents>,
    contents: Contents,
    progress: &ProgressBar,
) -> Result<Exported, BackupError> {
    let mut out = BufWriter::with_capacity(1 << 16, &mut spool);
    let exported = backup::export(store, queues, contents, &mut out, progress).await;
    drop(out);
    store.close().await;
    spool.finish()?;
    exported
}

async fn left_in_rabbitmq(addresses: &Addresses, topology: &Topology) -> Vec<String> {
    let census = async {
        let counts = timeout(CENSUS_TIMEOUT, rabbitmq::census(addresses.clone(), topology));
        Ok::<_, BackupError>(counts.await??)
    };
    match census.await {
        Ok(counts) => counts.into_iter().filter_map(warning).collect(),
        Err(cause) => vec![format!(
            "RabbitMQ may hold accepted events that the log lacks, and could not be asked: {cause}"
        )],
    }
}

fn warning(QueueCount { name, ready, consumers }: QueueCount) -> Option<String> {
    let is_work = name.starts_with(WORK_QUEUE);
    match ready {
        0 if is_work && consumers > 0 => Some(
            "nodes are running, and any accepted events that they have not stored yet are not in \
             this backup"
                .into(),
        ),
        0 => None,
        _ if is_work => Some(format!(
            "RabbitMQ still holds accepted events that the log lacks ({ready} messages in {name}), \
             and they are not in this backup"
        )),
        _ => Some(format!(
            "RabbitMQ still holds {ready} messages in {name}, and they are not in this backup"
        )),
    }
}

/// Reads the lines after `header` into an empty store, as the log with the id `log`.
pub async fn import(
    setup: &Setup,
    header: Header,
    log: Uuid,
    input: &mut dyn BufRead,
) -> Result<(), TransferError> {
    let (config, (store, queues)) =
        (&setup.config, backend::open_store(setup, Purpose::Write).await?);
    let topology = backend::topology(config, &Bindings::new());
    match &queues {
        Queues::Embedded(database) => {
            let queues = EmbeddedBroker::new(database.clone(), topology.clone());
            backup::check_empty(&*store, Some(&queues)).await?;
        }
        // RabbitMQ's queues need not be empty: the restored log should still get their events.
        Queues::RabbitMq(addresses) => {
            backup::check_empty(&*store, None).await?;
            let restored = backend::owner(config, &*store, header.log).await?;
            let release = || rabbitmq::release((*addresses).clone(), &restored);
            backend::retry_while_starting(config, release).await?;
        }
    }
    let broker = backend::open_broker(config, queues, topology.clone(), None).await?;
    let (topology, subscribers) = (&topology, &config.subscribers);
    let import =
        backup::Import { store: &store, broker: &*broker, topology, subscribers, header, log };
    let outcome = import.run(input).await;
    store.close().await;
    broker.close().await;
    Ok(outcome?)
}
