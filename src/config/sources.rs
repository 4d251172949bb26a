//! Where settings come from, and which source gave which.

use std::path::Path;

use figment::{
    Figment,
    error::Kind,
    providers::{Format, Serialized, Toml},
    value::{Dict, Value},
};

use super::{Check, ConfigError, Environment, Settings};

const DEFAULTS: &str = include_str!("../../config/default.toml");
/// Two underscores, because Kubernetes sets `THROUGHLINE_PORT` for a service of that name.
const PREFIX: &str = "THROUGHLINE__";
const SHORT_NAMES: [(&str, [&str; 2]); 11] = [
    ("HOST", ["http", "host"]),
    ("PORT", ["http", "port"]),
    ("API_KEY", ["http", "api_key"]),
    ("BACKEND", ["storage", "backend"]),
    ("DATA_DIR", ["storage", "data_dir"]),
    ("MONGO_URI", ["storage", "mongo_uri"]),
    ("MONGO_DB_NAME", ["storage", "mongo_db_name"]),
    ("AMQP_URL", ["broker", "amqp_url"]),
    ("WORKER_PREFETCH", ["worker", "prefetch"]),
    ("OUTBOX_POLL_MS", ["outbox", "poll_ms"]),
    ("LOG_LEVEL", ["log", "level"]),
];

pub(super) struct Sources {
    defaults: Dict,
    /// The user's, each under the name of its file or variable. Later ones win.
    layers: Vec<(String, Value)>,
}

impl Sources {
    pub fn gather(file: Option<&Path>, environment: &Environment) -> Result<Self, ConfigError> {
        let fail = |name: &str, cause: String| ConfigError(vec![format!("{name}: {cause}")]);
        let defaults = parse(DEFAULTS).map_err(|cause| fail("the defaults", cause))?;
        let mut layers = Vec::new();
        if let Some(file) = file {
            let name = file.display().to_string();
            let settings = read_text(file).and_then(|text| parse(&text));
            layers.push((
                name.clone(),
                settings.map_err(|e| fail(&format!("--config {name}"), e))?.into(),
            ));
        }
        // An empty variable is how a compose file leaves one unset.
        let set = || {
            environment
                .iter()
                .map(|(name, text)| (name, text.trim()))
                .filter(|(_, text)| !text.is_empty())
        };
        for (name, text) in set() {
            if let Some((_, path)) = SHORT_NAMES.iter().find(|(short, _)| short == name) {
                layers.push((name.clone(), nest(path, text.into())));
            }
        }
        for (name, text) in set() {
            let Some(path) = name.strip_prefix(PREFIX).map(str::to_lowercase) else { continue };
            // All else stays text until its setting is known, so that `012345` can be a key.
            let list = text
                .starts_with('[')
                .then(|| parse(&format!("list = {text}")).ok()?.remove("list"));
            let value = list.flatten().unwrap_or_else(|| text.into());
            layers.push((name.clone(), nest(&path.split("__").collect::<Vec<_>>(), value)));
        }
        Ok(Self { defaults, layers })
    }

    /// Serde stops at its first error, so each wrong setting is told, taken out, and the rest tried
    /// again.
    pub fn extract(&self, check: &mut Check<'_>) -> Option<Settings> {
        let mut layers: Vec<Value> = self.layers.iter().map(|(_, layer)| layer.clone()).collect();
        loop {
            let base = Figment::from(Serialized::defaults(&self.defaults));
            let merged =
                layers.iter().fold(base, |all, layer| all.merge(Serialized::defaults(layer)));
            let error = match merged.extract_lossy() {
                Ok(settings) => return Some(settings),
                Err(error) => error,
            };
            check.fault(&error.path, explain(&error.kind));
            layers.iter_mut().rev().find_map(|layer| remove(layer, &error.path))?;
        }
    }

    /// Whether the user has set it, rather than the defaults.
    pub fn is_given(&self, path: &[&str]) -> bool {
        self.layers.iter().any(|(_, layer)| holds(layer, path))
    }

    /// A setting's name, and where its value came from.
    pub fn describe(&self, path: &[impl AsRef<str>]) -> String {
        let path: Vec<&str> = path.iter().map(AsRef::as_ref).collect();
        let giving = |path: &[&str]| self.layers.iter().rev().find(|(_, layer)| holds(layer, path));
        let short = SHORT_NAMES.iter().find(|(_, setting)| *setting == *path);
        let name = path.join(".");
        match (giving(&path), short) {
            (Some((source, _)), _) => format!("{name} (from {source})"),
            (None, Some((variable, _))) => format!("{name} ({variable})"),
            (None, None) => match path.get(..2).and_then(giving) {
                Some((source, _)) => format!("{name} (from {source})"),
                None => name,
            },
        }
    }
}

pub(super) fn read_text(file: &Path) -> Result<String, String> {
    let bytes = std::fs::read(file).map_err(|error| format!("cannot be read: {error}"))?;
    match encoding_rs::UTF_8.decode(&bytes) {
        (text, _, false) => Ok(text.into_owned()),
        (_, encoding, true) => Err(format!("is not valid {} text", encoding.name())),
    }
}

/// The parser's error quotes the line at fault, which may hold a secret, so that part is left out.
fn parse(text: &str) -> Result<Dict, String> {
    Toml::from_str(text).map_err(|error| {
        let told = error.to_string();
        format!(
            "{}: {}",
            told.lines().next().unwrap_or_default(),
            error.message().replace('\n', "; ")
        )
    })
}

/// Never repeats a value, for the same reason.
fn explain(kind: &Kind) -> String {
    match kind {
        Kind::InvalidType(_, wanted) | Kind::InvalidValue(_, wanted) => match wanted.as_str() {
            "u16" => "must be a whole number, up to 65535".into(),
            "u32" | "u64" | "usize" => "must be a whole number that is not negative".into(),
            "a duration" => "must be a duration, such as \"500ms\", \"30s\" or \"7d\"".into(),
            "a sequence" => "must be a list, such as [\"a\", \"b\"]".into(),
            _ if wanted.starts_with("struct") => "must be a table".into(),
            _ => format!("must be {wanted}"),
        },
        Kind::UnknownField(_, known) => {
            format!("is not a setting. Known here: {}", known.join(", "))
        }
        Kind::UnknownVariant(_, known) => format!("must be one of {}", known.join(", ")),
        other => other.to_string(),
    }
}

fn nest(path: &[&str], value: Value) -> Value {
    path.iter().rev().fold(value, |value, key| Dict::from([((*key).to_owned(), value)]).into())
}

fn holds(value: &Value, path: &[&str]) -> bool {
    let Some((key, rest)) = path.split_first() else { return true };
    let child = match value {
        Value::Dict(_, table) => table.get(*key),
        Value::Array(_, items) => key.parse().ok().and_then(|index: usize| items.get(index)),
        _ => None,
    };
    child.is_some_and(|child| holds(child, rest))
}

/// Takes out the setting at `path`. For an item of a list that is the whole list, so that no index
/// shifts.
fn remove(value: &mut Value, path: &[String]) -> Option<Value> {
    let (key, rest) = path.split_first()?;
    match value {
        Value::Dict(_, table) => {
            let child = table.get_mut(key)?;
            match (rest, &*child) {
                ([], _) | ([_], Value::Array(..)) => table.remove(key),
                _ => remove(child, rest),
            }
        }
        Value::Array(_, items) => remove(items.get_mut(key.parse::<usize>().ok()?)?, rest),
        _ => None,
    }
}
