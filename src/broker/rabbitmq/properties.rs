//! Conversion between our message properties and AMQP's.

use lapin::{
    BasicProperties,
    types::{AMQPValue, FieldTable},
};

use super::short;
use crate::broker::Properties;

const RETRY_COUNT: &str = "x-retry-count";
const PERSISTENT: u8 = 2;

pub(super) fn encode(properties: &Properties) -> lapin::Result<BasicProperties> {
    let mut encoded = BasicProperties::default().with_delivery_mode(PERSISTENT);
    if let Some(content_type) = &properties.content_type {
        encoded = encoded.with_content_type(short(content_type)?);
    }
    if let Some(id) = &properties.message_id {
        encoded = encoded.with_message_id(short(id)?);
    }
    let mut headers = FieldTable::default();
    if properties.retry_count > 0 {
        headers.insert(RETRY_COUNT.into(), AMQPValue::LongLongInt(properties.retry_count.into()));
    }
    for (name, value) in &properties.headers {
        headers.insert(short(name)?, AMQPValue::LongString(value.as_str().into()));
    }
    Ok(if headers.inner().is_empty() { encoded } else { encoded.with_headers(headers) })
}

/// Keeps only the retry count and the text headers. All our other headers are text.
pub(super) fn decode(properties: &BasicProperties) -> Properties {
    let mut decoded = Properties {
        content_type: properties.content_type().as_ref().map(ToString::to_string),
        message_id: properties.message_id().as_ref().map(ToString::to_string),
        ..Properties::default()
    };
    for (name, value) in properties.headers().iter().flatten() {
        match value {
            AMQPValue::LongLongInt(count) if name.as_str() == RETRY_COUNT => {
                decoded.retry_count = (*count).clamp(0, u16::MAX.into()) as u32;
            }
            AMQPValue::LongString(text) => {
                decoded.headers.insert(name.to_string(), text.to_string());
            }
            _ => {}
        }
    }
    decoded
}
