//! GPU time, by queue, namespace and model, and on request by person and by label.

use std::ops::Range;
use std::time::{SystemTime, UNIX_EPOCH};

use axum::extract::{Query, State};
use axum::{Extension, Json};
use berth_api::{self as api, Usage, UsageItem, Waste};
use berth_ledger::UsageDetail;
use berth_model::access::{Caller, TokenRole};
use berth_model::records::{UsageRecord, WasteRecord};
use berth_model::time::Timestamp;
use serde::Deserialize;
use utoipa::IntoParams;

use crate::auth::Authenticated;
use crate::error::ApiError;
use crate::{Gateway, GatewayState, lists};

const WASTE_LISTED: i64 = 5;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
pub struct Period {
    /// A time in UTC, a date, or how long ago, such as `24h`. Default: 7d.
    since: Option<String>,
    /// The same. Default: now.
    until: Option<String>,
    /// Default: every namespace that the token may see.
    namespace: Option<String>,
    /// Also sum by the submitter's token.
    #[serde(default, rename = "byUser")]
    by_user: bool,
    /// Also sum by the value of this label.
    #[serde(rename = "byLabel")]
    by_label: Option<String>,
    /// Also sum CPU, with that of the pods that have no GPU.
    #[serde(default)]
    cpu: bool,
}

fn parse_time(field: &str, text: &str, now: SystemTime) -> Result<SystemTime, ApiError> {
    let ago = humantime::parse_duration(text)
        .ok()
        .map(|ago| now.checked_sub(ago).unwrap_or(UNIX_EPOCH).max(UNIX_EPOCH));
    let absolute = || {
        [text.to_owned(), format!("{text} 00:00:00")]
            .iter()
            .find_map(|text| humantime::parse_rfc3339_weak(text).ok())
    };
    ago.or_else(absolute).ok_or_else(|| {
        ApiError::bad_request(format!("{field}: write how long ago, such as 24h, or a time in UTC, such as 2026-03-01 or 2026-03-01T12:00:00Z"))
    })
}

pub fn timestamp(time: SystemTime) -> Timestamp {
    Timestamp::ZERO + time.duration_since(UNIX_EPOCH).unwrap_or_default()
}

/// GPU-hours over a period. A share counts as quotas count it.
#[utoipa::path(get, path = api::USAGE, params(Period), responses((status = OK, body = Usage)))]
pub async fn usage(
    State(gateway): GatewayState,
    Extension(auth): Extension<Authenticated>,
    Query(period): Query<Period>,
) -> Result<Json<Usage>, ApiError> {
    auth.require(&[TokenRole::Administrator, TokenRole::User, TokenRole::Viewer], "read GPU use")?;
    let (_, filter) = lists::select(&auth, "pods", period.namespace, None)?;
    let now = SystemTime::now();
    let since = parse_time("since", period.since.as_deref().unwrap_or("7d"), now)?;
    let until = parse_time("until", period.until.as_deref().unwrap_or("0s"), now)?;
    if since > until {
        return Err(ApiError::bad_request("since: is later than until"));
    }
    // Older records have been pruned, so a sum that began earlier would pass for the whole.
    let kept_since = now.checked_sub(gateway.usage_history).unwrap_or(UNIX_EPOCH);
    if until < kept_since {
        let kept_since = humantime::format_rfc3339_seconds(kept_since);
        let cause =
            format!("until: GPU time is kept only from {kept_since}, by the setting usage_history");
        return Err(ApiError::bad_request(cause));
    }
    let since = since.max(kept_since);
    if let Some(key) = &period.by_label {
        if period.cpu {
            return Err(ApiError::bad_request(
                "byLabel: cannot be combined with cpu, since labels are kept only for pods with GPUs",
            ));
        }
        berth_manifest::check_key("byLabel", key).map_err(ApiError::bad_request)?;
    }
    let detail =
        UsageDetail { by_user: period.by_user, by_label: period.by_label, with_cpu: period.cpu };
    let range = timestamp(since)..timestamp(until);
    let records =
        gateway.usage(auth.caller(), range.clone(), filter.namespaces.clone(), detail).await?;
    let item = |record: UsageRecord| UsageItem {
        queue: record.queue,
        namespace: record.namespace,
        model: record.model,
        user: record.user,
        label: record.label,
        gpu_hours: record.gpu_hours,
        lost_gpu_hours: record.lost_gpu_hours,
        measured_gpu_hours: record.measured_gpu_hours,
        used_gpu_hours: record.used_gpu_hours,
        cpu_hours: record.cpu_hours,
    };
    let mut largest_waste = Vec::new();
    if records.iter().any(|record| record.measured_gpu_hours > 0.0) {
        largest_waste = gateway.largest_waste(auth.caller(), range, filter.namespaces).await?;
    }
    let since = humantime::format_rfc3339_seconds(since).to_string();
    let until = humantime::format_rfc3339_seconds(until).to_string();
    Ok(Json(Usage { since, until, items: records.into_iter().map(item).collect(), largest_waste }))
}

impl Gateway {
    async fn largest_waste(
        &self,
        caller: &Caller,
        period: Range<Timestamp>,
        namespaces: Option<Vec<String>>,
    ) -> Result<Vec<Waste>, ApiError> {
        let permit = self.long_read(caller).await?;
        let ledger = self.ledger.clone();
        let read = async move {
            ledger
                .largest_waste(period.start, period.end, namespaces.as_deref(), WASTE_LISTED)
                .await
        };
        let waste = |WasteRecord { namespace, pod, queue, user, gpu_hours, used_gpu_hours }| {
            Waste { namespace, pod, queue, user, gpu_hours, used_gpu_hours }
        };
        Ok(permit.run(read).await?.into_iter().map(waste).collect())
    }

    pub async fn usage(
        &self,
        caller: &Caller,
        period: Range<Timestamp>,
        namespaces: Option<Vec<String>>,
        detail: UsageDetail,
    ) -> Result<Vec<UsageRecord>, ApiError> {
        let permit = self.long_read(caller).await?;
        let ledger = self.ledger.clone();
        let read = async move {
            ledger.gpu_time(period.start, period.end, namespaces.as_deref(), &detail).await
        };
        Ok(permit.run(read).await?)
    }
}
