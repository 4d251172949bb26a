//! Loads the sources of settings, and tracks which source set each value.

use std::path::Path;

use figment::{
    Figment, Metadata, Profile, Provider,
    providers::{Format, Toml},
    value::{Dict, Map, Value},
};

/// The process's environment, passed in.
pub type Environment = std::collections::BTreeMap<String, String>;

const DEFAULTS: &str = include_str!("../../config/default.toml");
const DEFAULTS_NAME: &str = "the defaults";
/// Two underscores, because Kubernetes sets `THROUGHLINE_PORT` for a service of that name.
const PREFIX: &str = "THROUGHLINE__";
const SHORT_NAMES: [(&str, &str); 12] = [
    ("HOST", "http.host"),
    ("PORT", "http.port"),
    ("API_KEY", "http.api_key"),
    ("BACKEND", "storage.backend"),
    ("DATA_DIR", "storage.data_dir"),
    ("MONGO_URI", "storage.mongo_uri"),
    ("MONGO_DB_NAME", "storage.mongo_db_name"),
    ("AMQP_URL", "broker.amqp_url"),
    ("BACKUP_URL", "backup.url"),
    ("WORKER_PREFETCH", "worker.prefetch"),
    ("OUTBOX_POLL_MS", "outbox.poll_ms"),
    ("LOG_LEVEL", "log.level"),
];

/// The settings from one file or environment variable, labelled with its name.
#[derive(Clone)]
pub(super) struct Source {
    name: String,
    pub settings: Value,
}

impl Source {
    pub fn new(name: &str, settings: Value) -> Self {
        Self { name: name.into(), settings }
    }

    pub fn is_defaults(&self) -> bool {
        self.name == DEFAULTS_NAME
    }
}

impl Provider for Source {
    fn metadata(&self) -> Metadata {
        Metadata::named(self.name.clone())
    }

    fn data(&self) -> figment::Result<Map<Profile, Dict>> {
        Ok(Profile::Default.collect(self.settings.deserialize()?))
    }
}

/// Returns the defaults, the file, the short-named variables and the prefixed variables, in that
/// order. Later sources win.
pub(super) fn gather(
    file: Option<&Path>,
    environment: &Environment,
) -> Result<Vec<Source>, String> {
    let mut sources = vec![Source { name: DEFAULTS_NAME.into(), settings: parse(DEFAULTS)? }];
    if let Some(file) = file {
        let name = file.display().to_string();
        let settings = read_text(file).and_then(|text| parse(&text));
        let settings = settings.map_err(|cause| format!("--config {name}: {cause}"))?;
        sources.push(Source { name, settings });
    }
    let mut add_variable = |name: &str, path: &str, value| {
        sources.push(Source { name: name.into(), settings: figment::util::nest(path, value) });
    };
    // An empty variable is how a compose file leaves one unset.
    let text_of = |name: &str| Some(environment.get(name)?.trim()).filter(|text| !text.is_empty());
    for (name, path) in SHORT_NAMES {
        text_of(name).into_iter().for_each(|text| add_variable(name, path, text.into()));
    }
    for name in environment.keys() {
        let Some((path, text)) = name.strip_prefix(PREFIX).zip(text_of(name)) else { continue };
        // Anything but a list stays a string until the setting's type is known, so that `012345`
        // can be a key.
        let list =
            text.starts_with('[').then(|| parse(&format!("list = {text}")).ok()?.find("list"));
        let value = list.flatten().unwrap_or_else(|| text.into());
        add_variable(name, &path.to_lowercase().replace("__", "."), value);
    }
    Ok(sources)
}

pub(super) fn merge(sources: &[Source]) -> Figment {
    sources.iter().fold(Figment::new(), Figment::merge)
}

/// The file or variable that set the value at `path`, or `None` if the user has not set it.
pub(super) fn source_of<'f>(merged: &'f Figment, path: &[&str]) -> Option<&'f str> {
    Some(&*merged.find_metadata(path)?.name).filter(|name| *name != DEFAULTS_NAME)
}

/// A setting's name, with the source of its value or, failing that, of its table.
pub(super) fn describe(merged: &Figment, path: &[&str]) -> String {
    let name = path.join(".");
    let variable = SHORT_NAMES.iter().find(|(_, setting)| *setting == name);
    let table = || source_of(merged, path.get(..2)?).filter(|_| variable.is_none());
    match (source_of(merged, path).or_else(table), variable) {
        (Some(source), _) => format!("{name} (from {source})"),
        (None, Some((variable, _))) => format!("{name} ({variable})"),
        (None, None) => name,
    }
}

pub(super) fn read_text(file: &Path) -> Result<String, String> {
    let bytes = std::fs::read(file).map_err(|error| format!("cannot be read: {error}"))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (_, encoding, true) => Err(format!("is not valid {} text", encoding.name())),
    }
}

/// The parser's full error is not used: it quotes the offending line, which may hold a secret.
fn parse(text: &str) -> Result<Value, String> {
    Toml::from_str::<Dict>(text).map(Into::into).map_err(|error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or(text);
        let line = before.split('\n').count();
        let column = before.chars().rev().take_while(|character| *character != '\n').count() + 1;
        let cause = error.message().replace('\n', "; ");
        format!("TOML parse error at line {line}, column {column}: {cause}")
    })
}
