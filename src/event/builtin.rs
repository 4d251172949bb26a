//! The built-in types: what each payload must contain, and what is derived from it.

use std::borrow::Cow;

use super::{Classification, Violation, json::JsonRef, level::Level};

/// The classification, tag and subject derived from a payload.
#[derive(Debug, Default)]
pub(super) struct PayloadInfo<'a> {
    pub classification: Classification,
    pub tag: Option<Cow<'a, str>>,
    pub subject: Option<Cow<'a, str>>,
}

/// Reads an object payload. The result is only meaningful if no violation was added.
pub(super) type PayloadReader = for<'a> fn(JsonRef<'a>, &mut Checks<'_>) -> PayloadInfo<'a>;

pub(super) const TYPES: [(&str, PayloadReader); 4] =
    [("pipeline", pipeline), ("sensor", sensor), ("app", app), ("log", log)];

fn pipeline<'a>(payload: JsonRef<'a>, check: &mut Checks<'_>) -> PayloadInfo<'a> {
    let [id, step, status, duration] = payload.pick(["pipelineId", "step", "status", "durationMs"]);
    let subject = check.text("pipelineId", id);
    check.text("step", step);
    let status = check.one_of("status", status, &["started", "passed", "failed"]);
    if duration.is_some() {
        check.whole_number("durationMs", duration, 0);
    }
    let classification = match status.as_deref() {
        Some("failed") => Classification::Critical,
        _ => Classification::Normal,
    };
    PayloadInfo { classification, tag: status, subject }
}

fn sensor<'a>(payload: JsonRef<'a>, check: &mut Checks<'_>) -> PayloadInfo<'a> {
    let [id, metric, value, unit] = payload.pick(["sensorId", "metric", "value", "unit"]);
    let subject = check.text("sensorId", id);
    let metric = check.text("metric", metric);
    let value = check.read("value", value, || "a number".into(), JsonRef::as_f64);
    let celsius = if metric.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("temperature")) {
        let expected = || "a temperature unit: celsius, fahrenheit, kelvin, or C, F or K".into();
        check.read("unit", unit, expected, |unit| celsius(value.unwrap_or(0.0), &unit.as_str()?))
    } else {
        check.text("unit", unit);
        None
    };
    let classification = match celsius {
        Some(degrees) if degrees > 85.0 => Classification::Critical,
        Some(degrees) if degrees > 70.0 => Classification::Warning,
        _ => Classification::Normal,
    };
    PayloadInfo { classification, tag: metric, subject }
}

fn celsius(value: f64, unit: &str) -> Option<f64> {
    // Rounded, so that floating-point error in a conversion cannot push a value over a threshold.
    let rounded = |degrees: f64| (degrees * 1e9).round() / 1e9;
    match unit.trim().to_lowercase().trim_start_matches(['°', 'º']) {
        "celsius" | "c" | "cel" | "degc" | "℃" => Some(value),
        "fahrenheit" | "f" | "[degf]" | "degf" | "℉" => Some(rounded((value - 32.0) / 1.8)),
        "kelvin" | "k" => Some(rounded(value - 273.15)),
        _ => None,
    }
}

fn app<'a>(payload: JsonRef<'a>, check: &mut Checks<'_>) -> PayloadInfo<'a> {
    let [action, user, meta] = payload.pick(["action", "userId", "meta"]);
    let tag = check.text("action", action);
    let subject = user.and_then(|_| check.text("userId", user));
    if meta.is_some() {
        check.object("meta", meta);
    }
    PayloadInfo { tag, subject, ..PayloadInfo::default() }
}

fn log<'a>(payload: JsonRef<'a>, check: &mut Checks<'_>) -> PayloadInfo<'a> {
    let [body, severity] = payload.pick(["body", "severity"]);
    check.read("body", body, || "any value but null".into(), Some);
    let expected = || "a string, such as \"warn\"".into();
    let severity =
        severity.and_then(|_| check.read("severity", severity, expected, JsonRef::as_str));
    let level = severity.and_then(|name| Level::from_name(&name));
    let classification = level.map(Level::classification).unwrap_or_default();
    PayloadInfo { classification, ..PayloadInfo::default() }
}

pub(super) fn order(value: JsonRef<'_>, check: &mut Checks<'_>) {
    if !value.is_object() {
        return check.violations.push(Violation::new("", "must be an object with a quantity"));
    }
    let [quantity] = value.pick(["quantity"]);
    check.whole_number("quantity", quantity, 1);
}

/// Checks the required members of the object at the pointer `parent`, collecting violations.
pub(super) struct Checks<'v> {
    pub parent: &'static str,
    pub violations: &'v mut Vec<Violation>,
}

impl Checks<'_> {
    pub fn read<'a, T>(
        &mut self,
        name: &str,
        value: Option<JsonRef<'a>>,
        expected: impl FnOnce() -> String,
        read: impl FnOnce(JsonRef<'a>) -> Option<T>,
    ) -> Option<T> {
        let found = value.and_then(read);
        if found.is_none() {
            let detail = match value {
                None => format!("is required, and must be {}", expected()),
                Some(value) => {
                    format!("must be {}, not {}", expected(), super::excerpt(value.get(), 60))
                }
            };
            self.violations.push(Violation::new(format!("{}/{name}", self.parent), detail));
        }
        found
    }

    pub fn text<'a>(&mut self, name: &str, value: Option<JsonRef<'a>>) -> Option<Cow<'a, str>> {
        let expected = || "a string that is not empty".into();
        self.read(name, value, expected, |value| value.as_str().filter(|text| !text.is_empty()))
    }

    pub fn object<'a>(&mut self, name: &str, value: Option<JsonRef<'a>>) -> Option<JsonRef<'a>> {
        self.read(name, value, || "an object".into(), |value| value.is_object().then_some(value))
    }

    fn one_of<'a>(
        &mut self,
        name: &str,
        value: Option<JsonRef<'a>>,
        options: &[&str],
    ) -> Option<Cow<'a, str>> {
        let expected = || format!("one of {}", options.join(", "));
        self.read(name, value, expected, |value| value.as_str().filter(|t| options.contains(&&**t)))
    }

    fn whole_number(&mut self, name: &str, value: Option<JsonRef<'_>>, min: u8) {
        let fits = |number: &f64| number.fract() == 0.0 && *number >= f64::from(min);
        let expected = || format!("a whole number of at least {min}");
        self.read(name, value, expected, |value| value.as_f64().filter(fits));
    }
}
