//! Opens what an export reads, and what an import, a restore or a branch writes, on either back end.

use std::{
    io::{BufRead, BufWriter, Write},
    sync::Arc,
    time::Duration,
};

use indicatif::ProgressBar;
use tokio::time::timeout;

use super::{
    Setup,
    backend::{self, OpenStore, Purpose, Queues},
};
use crate::{
    broker::{
        Broker, QueueContents,
        rabbitmq::{self, Addresses, QueueCount},
        topology::{Bindings, Topology, WORK_QUEUE},
    },
    config::Config,
    features::{
        backup::{self, BackupError, Contents, Exported, Header, Import, Relation, Spool, Target},
        subscribers::definition,
    },
    runtime::outage::OpenError,
    storage::{Store, log::Lineage, sqlite::database::Database},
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
    match &queues {
        Queues::Embedded(database) => {
            let (spool, queues) =
                (Spool::new(out, has_log_grown(database.clone())), queues.contents(topology));
            Ok((
                export_to(spool, &*store, queues.as_deref(), contents, progress).await?,
                Vec::new(),
            ))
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
    mut spool: Spool<impl Fn() -> bool + Send>,
    store: &dyn Store,
    queues: Option<&dyn QueueContents>,
    contents: Contents,
    progress: &ProgressBar,
) -> Result<Exported, BackupError> {
    let mut out = BufWriter::with_capacity(1 << 16, &mut spool);
    let exported = backup::export(store, queues, contents, &mut out, progress).await;
    drop(out);
    // MongoDB's client stays open, since the other streams share it.
    if !store.is_shared() {
        store.close().await;
    }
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

/// The store and the broker that an import or a restore writes to.
pub(super) struct ImportTarget {
    store: Arc<dyn Store>,
    broker: Arc<dyn Broker>,
    topology: Topology,
}

impl ImportTarget {
    /// RabbitMQ's queues need not be empty: the restored log should still get their events.
    pub async fn check_empty(
        setup: &Setup,
        (store, queues): &OpenStore<'_>,
    ) -> Result<(), BackupError> {
        let queues = queues.contents(backend::topology(&setup.config, &Bindings::new()));
        backup::check_empty(&**store, queues.as_deref()).await
    }

    /// Takes the vhost over, if it belongs to a log of `lineage`.
    pub async fn open(
        setup: &Setup,
        (store, queues): OpenStore<'_>,
        lineage: &Lineage,
    ) -> Result<Self, TransferError> {
        let (config, topology) =
            (&setup.config, backend::topology(&setup.config, &Bindings::new()));
        if let Queues::RabbitMq(addresses) = &queues {
            let restored = backend::owner(config, &*store, lineage).await?;
            let release = || rabbitmq::release((*addresses).clone(), &restored);
            backend::retry_while_starting(config, release).await?;
        }
        let (broker, _) = backend::open_broker(config, queues, topology.clone(), None).await?;
        Ok(Self { store, broker, topology })
    }

    pub fn borrow<'a>(&'a self, config: &'a Config) -> Target<'a> {
        let Self { store, broker, topology } = self;
        Target { store, broker: &**broker, topology, subscribers: &config.subscribers }
    }

    /// MongoDB's client stays open, since the other streams share it.
    pub async fn close(&self) {
        if !self.store.is_shared() {
            self.store.close().await;
        }
        self.broker.close().await;
    }
}

/// Reads the lines after `header` into an empty store, and returns the header of the new log.
pub async fn import(
    setup: &Setup,
    header: Header,
    relation: Relation,
    input: &mut dyn BufRead,
) -> Result<Header, TransferError> {
    let opened = backend::open_store(setup, Purpose::Write).await?;
    ImportTarget::check_empty(setup, &opened).await?;
    let target = ImportTarget::open(setup, opened, &header.lineage()).await?;
    let import = async {
        Import::begin(target.borrow(&setup.config), header, relation)
            .await?
            .read_export(input)
            .await
    };
    let imported = import.await;
    target.close().await;
    Ok(imported?)
}

/// Makes the log a branch of itself, at its head. Returns the new lineage, or `None` if no node has
/// served from the store.
pub async fn branch(setup: &Setup) -> Result<Option<Lineage>, TransferError> {
    if setup.data_dir().is_some_and(|folder| !Database::exists_in(folder)) {
        return Ok(None);
    }
    let (store, _) = backend::open_store(setup, Purpose::Write).await?;
    let branch = async {
        backup::check_not_served(&*store).await?;
        let lineage = Lineage::load(&*store).await?;
        if lineage.id.is_nil() {
            return Ok::<_, BackupError>(None);
        }
        let branch = lineage.branch_at(store.head().await?);
        definition::skip_lost_loans(store.clone()).await?;
        branch.save(&*store).await?;
        Ok(Some(branch))
    };
    Ok(branch.await?)
}
