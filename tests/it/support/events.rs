//! Events to send, and ways to look at what comes back.

use serde_json::{Value, json};
use uuid::Uuid;

pub fn event(type_name: &str, payload: Value) -> Value {
    json!({ "id": Uuid::new_v4(), "source": "test", "type": type_name, "payload": payload })
}

pub fn app(action: &str) -> Value {
    event("app", json!({ "action": action }))
}

pub fn apps(count: usize) -> Value {
    (0..count).map(|index| app(&format!("a{index}"))).collect()
}

pub fn temperature(value: f64, unit: &str) -> Value {
    event(
        "sensor",
        json!({ "sensorId": "t-7", "metric": "temperature", "value": value, "unit": unit }),
    )
}

pub fn critical() -> Value {
    temperature(91.5, "celsius")
}

pub fn with(mut event: Value, name: &str, value: impl Into<Value>) -> Value {
    event[name] = value.into();
    event
}

pub fn without(mut event: Value, name: &str) -> Value {
    event.as_object_mut().unwrap().remove(name);
    event
}

/// The value at `pointer` in each item, as a JSON array.
pub fn column<'a>(items: impl IntoIterator<Item = &'a Value>, pointer: &str) -> Value {
    items.into_iter().map(|item| item.pointer(pointer).cloned().unwrap_or_default()).collect()
}

pub fn items(array: &Value) -> &[Value] {
    array.as_array().unwrap_or_else(|| panic!("{array} is not an array"))
}

pub fn seqs(range: std::ops::RangeInclusive<u64>) -> Value {
    range.collect()
}

/// One event for each subject.
pub fn about(subjects: impl IntoIterator<Item = impl ToString>) -> Value {
    let event = |subject: String| event("app", json!({ "action": "a", "userId": subject }));
    subjects.into_iter().map(|subject| event(subject.to_string())).collect()
}
