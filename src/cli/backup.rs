//! `throughline restore`, `throughline backup verify` and `throughline branch`.

use super::{ALL_STREAMS, Failure, output};
use crate::{
    app::{self, RestoreOutcome, Setup},
    config::is_stream_name,
    features::backup::continuous::{self, Bucket, BucketError, OnDamage, Restored},
    runtime::outage::OpenError,
};

#[derive(clap::Args)]
pub(super) struct StreamChoice {
    /// Only this stream [default: every stream]
    #[arg(long, value_name = "NAME")]
    stream: Option<String>,
}

impl StreamChoice {
    fn includes(&self, name: &str) -> bool {
        self.stream.as_deref().is_none_or(|only| only == name || only == ALL_STREAMS)
    }

    /// Returns the chosen streams that have a folder in the bucket.
    async fn in_bucket(&self, setup: &Setup) -> Result<Vec<(String, Bucket)>, Failure> {
        let no_url = || OpenError::Refused("there is no backup: set BACKUP_URL".into());
        let spec = setup.config.backup.as_ref().ok_or_else(no_url)?;
        let bucket = Bucket::open(spec).map_err(OpenError::from)?;
        let mut names = bucket.folders().await.map_err(Failure::new)?;
        names.retain(|name| is_stream_name(name) && self.includes(name));
        names.sort_unstable();
        Ok(names.into_iter().map(|name| (name.clone(), bucket.of_stream(&name))).collect())
    }

    fn nothing_found(&self, setup: &Setup) -> Failure {
        let url = setup.config.backup.as_ref().map_or("", |spec| spec.url.as_str());
        let of_stream = self.stream.as_ref().map(|name| format!(" of the stream {name}"));
        Failure::new(format!("there is no backup{} at {url}", of_stream.unwrap_or_default()))
    }
}

fn list(damage: &[BucketError]) -> String {
    damage.iter().map(|error| format!("\n  {error}")).collect()
}

#[derive(clap::Args)]
pub(super) struct Restore {
    /// Restore what is intact of a damaged backup. Readers get a gap for the entries that are lost
    #[arg(long)]
    skip_damaged: bool,
    #[command(flatten)]
    streams: StreamChoice,
}

impl Restore {
    pub async fn run(self, setup: &Setup) -> Result<(), Failure> {
        let on_damage = if self.skip_damaged { OnDamage::Skip } else { OnDamage::Fail };
        let (mut has_found_any, mut has_restored_any) = (false, false);
        for (name, bucket) in self.streams.in_bucket(setup).await? {
            let meter = output::Meter::new(&format!("Restoring {name}"));
            let show = |done, total| meter.show(done, total);
            let restored = app::restore(&setup.any_stream(&name)?, &bucket, on_damage, &show).await;
            drop(meter);
            // An earlier run may have restored some streams before it was interrupted.
            has_found_any |= !matches!(restored, Ok(RestoreOutcome::NoBackup));
            let Restored { header, damage } = match restored? {
                RestoreOutcome::Restored(restored) => *restored,
                RestoreOutcome::NoBackup => continue,
                RestoreOutcome::StoreInUse => {
                    eprintln!("Warning: the store of {name} has data, and was left as it is.");
                    continue;
                }
            };
            has_restored_any = true;
            eprintln!("Restored {name} as the log {}, up to seq {}.", header.log, header.head);
            if !damage.is_empty() {
                eprintln!(
                    "Warning: these objects were skipped. They may have held changes to keys, \
                     subscribers and alerts, so check those. Give BACKUP_URL a new prefix before \
                     you start a node.{}",
                    list(&damage)
                );
            }
        }
        match (has_restored_any, has_found_any) {
            (true, _) => Ok(()),
            (false, true) => Err(Failure::new("nothing was restored. Use an empty store")),
            (false, false) => Err(self.streams.nothing_found(setup)),
        }
    }
}

#[derive(clap::Subcommand)]
pub(super) enum BackupCommand {
    /// Read the whole backup, and name every object that is missing or damaged
    Verify(StreamChoice),
}

impl BackupCommand {
    pub async fn run(self, setup: &Setup) -> Result<(), Failure> {
        let Self::Verify(streams) = self;
        let (mut has_found_any, mut damage) = (false, Vec::new());
        for (name, bucket) in streams.in_bucket(setup).await? {
            let meter = output::Meter::new(&format!("Verifying {name}"));
            let verified =
                continuous::verify(&bucket, &|done, total| meter.show(done, total)).await;
            drop(meter);
            let manifest = verified.map_err(Failure::new)?;
            has_found_any |= !manifest.is_empty();
            if let Some(header) = manifest.header().filter(|_| manifest.damage.is_empty()) {
                let (log, head, at) = (header.log, header.head, header.exported_at);
                output::line(format_args!(
                    "{name} is intact: the log {log} up to seq {head}, as of {at:.0}."
                ))?;
            }
            damage.extend(manifest.damage);
        }
        if !damage.is_empty() {
            return Err(Failure::new(format!("the backup is damaged:{}", list(&damage))));
        }
        if has_found_any { Ok(()) } else { Err(streams.nothing_found(setup)) }
    }
}

pub(super) async fn branch(setup: &Setup, streams: StreamChoice) -> Result<(), Failure> {
    let configured = setup.streams().map(|stream| stream.config.stream.clone());
    let names: Vec<_> = configured.chain(setup.unconfigured_streams().await?).collect();
    let mut has_found_any = false;
    for name in names.iter().filter(|name| streams.includes(name)) {
        if let Some(lineage) = app::branch(&setup.any_stream(name)?).await? {
            has_found_any = true;
            eprintln!("The stream {name} goes on as the log {}.", lineage.id);
        }
    }
    let nothing = "no Throughline has served from this store. Are its settings the node's?";
    if has_found_any { Ok(()) } else { Err(Failure::new(nothing)) }
}
