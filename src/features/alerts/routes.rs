//! Serves the HTTP routes under `/alerts`.

use std::sync::Arc;

use actix_web::{
    HttpResponse, delete, get,
    http::StatusCode,
    put,
    web::{Data, Path},
};
use jiff::Timestamp;
use serde::Serialize;
use utoipa::ToSchema;

use super::{
    Alerts, Tracker,
    alert::{Alert, Origin},
    change::timestamp,
    registry::{PutOutcome, no_alert},
    stored::AlertState,
};
use crate::{
    config::AlertSettings,
    event::{FilterSpec, Seq},
    http::{self, Answer, Caller, JsonBody, PageSize, Problem, Query, Routes, TextCursor, scope},
    storage::{PageLimit, Result, StoreError},
};

/// Its settings have the names that `PUT` takes.
#[derive(Default, Serialize, ToSchema)]
#[serde(rename_all = "camelCase")]
struct AlertView {
    name: String,
    /// It is in the configuration file, and cannot be changed over HTTP.
    read_only: bool,
    description: Option<String>,
    filter: FilterSpec,
    by: Option<String>,
    above: Option<u64>,
    window: Option<String>,
    #[serde(rename = "silent_for")]
    silent_for: Option<String>,
    /// The keys that are firing. Null stands for the events that have none.
    firing: Vec<Option<String>>,
    #[schema(value_type = u64)]
    cursor: Seq,
    /// How many keys it tracks, of at most `maxKeys`.
    keys: usize,
    max_keys: usize,
    /// When it last ignored a new key for lack of room.
    #[schema(value_type = Option<String>, format = DateTime, required)]
    key_limit_reached_at: Option<Timestamp>,
    /// Why it does not work, if the store holds it damaged. The other members then say nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    error: Option<String>,
}

impl Alerts {
    pub fn add_routes(routes: &mut Routes<'_>) {
        routes.service(list_alerts).service(get_alert).service(put_alert).service(delete_alert);
    }

    /// A damaged alert is shown with its error, so that it does not make the whole listing fail.
    async fn view(&self, name: &str, alert: Result<Arc<Alert>>) -> Result<AlertView> {
        match async { self.read_view(&*alert?).await }.await {
            Err(error @ StoreError::Damaged(_)) => Ok(AlertView {
                name: name.into(),
                read_only: self.is_in_file(name),
                error: Some(error.to_string()),
                ..AlertView::default()
            }),
            view => view,
        }
    }

    async fn read_view(&self, alert: &Alert) -> Result<AlertView> {
        let (spec, given) = (&alert.spec, &alert.spec.settings);
        let text = |duration| humantime::format_duration(duration).to_string();
        let view = |AlertState { cursor, tracker, .. }: &AlertState| AlertView {
            name: spec.name.clone(),
            read_only: alert.origin == Origin::File,
            description: given.description.clone(),
            filter: given.filter.clone(),
            by: given.by.clone(),
            above: given.above,
            window: given.window.map(text),
            silent_for: given.silent_for.map(text),
            firing: tracker.firing().map(|key| (!key.is_empty()).then(|| key.into())).collect(),
            cursor: alert.reader.skip(*cursor),
            keys: tracker.len(),
            max_keys: Tracker::max_keys(spec.trigger),
            key_limit_reached_at: tracker.full_at.map(timestamp),
            error: None,
        };
        if alert.follower.is_leading() {
            return Ok(alert.follower.read(view));
        }
        Ok(view(&AlertState::load(&*self.context.store, &spec.name).await?.unwrap_or_default()))
    }

    async fn view_of(&self, name: &str) -> Result<AlertView, Problem> {
        Ok(self.view(name, self.all().await?.remove(name).ok_or_else(no_alert)?).await?)
    }
}

#[derive(Serialize, ToSchema)]
struct AlertPage {
    data: Vec<AlertView>,
    #[schema(required)]
    next: Option<String>,
}

/// List the alerts, by name, with what is firing
#[utoipa::path(
    tag = "alerts",
    security(("key" = ["read"])),
    params(TextCursor, PageSize),
    responses((status = 200, description = "A page", body = AlertPage)),
)]
#[get("/alerts")]
async fn list_alerts(
    _: Caller<scope::ReadAll>,
    Query(TextCursor { after }): Query<TextCursor>,
    Query(PageSize { limit }): Query<PageSize>,
    alerts: Data<Alerts>,
) -> Answer {
    let (mut data, mut page) = (Vec::<AlertView>::new(), PageLimit::new(limit));
    for (name, alert) in alerts.all().await?.into_iter().filter(|(name, _)| *name > after) {
        if page.is_full() {
            return http::ok(&AlertPage { next: data.last().map(|last| last.name.clone()), data });
        }
        let view = alerts.view(&name, alert).await?;
        page.count(view.firing.iter().flatten().map(String::len).sum());
        data.push(view);
    }
    http::ok(&AlertPage { data, next: None })
}

/// An alert's settings, and what is firing
#[utoipa::path(
    tag = "alerts",
    security(("key" = ["read"])),
    params(("name" = String, Path)),
    responses((status = 200, description = "The alert", body = AlertView)),
)]
#[get("/alerts/{name}")]
async fn get_alert(_: Caller<scope::ReadAll>, name: Path<String>, alerts: Data<Alerts>) -> Answer {
    http::ok(&alerts.view_of(&name).await?)
}

/// Make an alert, or replace its settings
#[utoipa::path(
    tag = "alerts",
    security(("key" = ["admin"])),
    params(("name" = String, Path)),
    request_body = AlertSettings,
    responses(
        (status = 200, description = "It is changed", body = AlertView),
        (status = 201, description = "It is made, and watches from the head on", body = AlertView),
    ),
)]
#[put("/alerts/{name}")]
async fn put_alert(
    caller: Caller<scope::Admin>,
    name: Path<String>,
    JsonBody(settings): JsonBody<AlertSettings>,
    alerts: Data<Alerts>,
) -> Answer {
    let is_new = alerts.put(&name, settings).await? == PutOutcome::Created;
    tracing::info!(key = caller.key_name(), alert = *name, is_new, "stored an alert");
    Ok(http::json(
        if is_new { StatusCode::CREATED } else { StatusCode::OK },
        &alerts.view_of(&name).await?,
    ))
}

/// Delete an alert
#[utoipa::path(
    tag = "alerts",
    security(("key" = ["admin"])),
    params(("name" = String, Path)),
    responses((status = 204, description = "It is gone")),
)]
#[delete("/alerts/{name}")]
async fn delete_alert(
    caller: Caller<scope::Admin>,
    name: Path<String>,
    alerts: Data<Alerts>,
) -> Answer {
    alerts.delete(&name).await?;
    tracing::info!(key = caller.key_name(), alert = *name, "deleted an alert");
    Ok(HttpResponse::NoContent().finish())
}
