//! Posts notices to the administrator's webhook, at least once and in order.

use std::time::{Duration, Instant};

use anyhow::{Context, anyhow, ensure};
use berth_ledger::{Ledger, Notice, NoticeKind};
use berth_settings::{Secret, Trust};
use tokio::time::sleep;

/// Chat services take about one message a second.
const SEND_EVERY: Duration = Duration::from_secs(1);
const RETRY_AFTER_MAX: Duration = Duration::from_secs(60);
const POST_TIMEOUT: Duration = Duration::from_secs(10);
/// Older notices are dropped, so that a webhook that comes back is not flooded.
const AGE_MAX: Duration = Duration::from_secs(3600);
/// Bounds what one query reads.
const PERIOD_MAX: Duration = Duration::from_secs(30);
const NOTICES_PER_POST: usize = 500;
const LINES_PER_POST: usize = 20;

pub async fn send(ledger: &Ledger, webhook: Option<&Secret>) {
    loop {
        let sent = match webhook {
            Some(url) => send_unsent(ledger, url).await,
            None if ledger.set_notices_sent(None).await.is_ok() => return,
            None => Ok(()),
        };
        if let Err(error) = sent {
            tracing::warn!("sending notices: {error:#}");
        }
        sleep(SEND_EVERY).await;
    }
}

async fn send_unsent(ledger: &Ledger, url: &Secret) -> anyhow::Result<()> {
    let unsent = ledger.unsent_period().await?;
    let start = unsent.start.max(unsent.end - AGE_MAX);
    let end = unsent.end.min(start + PERIOD_MAX);
    if start >= end {
        return Ok(());
    }
    let give_up_at = Instant::now() + AGE_MAX.saturating_sub(unsent.end.since(start));
    for notices in ledger.notices(start..end).await?.chunks(NOTICES_PER_POST) {
        let body = body(notices);
        let mut pause = SEND_EVERY;
        while let Err(error) = post(url.clone(), body.clone()).await {
            tracing::warn!("posting to notice_webhook: {error:#}");
            if Instant::now() >= give_up_at {
                break;
            }
            sleep(pause).await;
            pause = (2 * pause).min(RETRY_AFTER_MAX);
        }
    }
    Ok(ledger.set_notices_sent(Some(end)).await?)
}

/// An error never has the URL, which is a secret.
async fn post(url: Secret, body: String) -> anyhow::Result<()> {
    let posting = tokio::task::spawn_blocking(move || {
        let trust = Trust { allow_plain_http: true, ..Trust::default() };
        let hide = |error: String| anyhow!(error.replace(url.expose(), "the URL"));
        let client = berth_runtime::http::client(url.expose(), &trust)
            .map_err(|error| hide(error.to_string()))?;
        let request = client.post(url.expose()).config().timeout_global(Some(POST_TIMEOUT)).build();
        let response = request
            .content_type("application/json")
            .send(body)
            .map_err(|error| hide(error.to_string()))?;
        ensure!(response.status().is_success(), "it answered {}", response.status());
        Ok(())
    });
    posting.await.context("the request was cut short")?
}

fn body(notices: &[Notice]) -> String {
    let mut lines = Vec::from_iter(notices.iter().take(LINES_PER_POST).map(line));
    if notices.len() > LINES_PER_POST {
        lines.push(format!("and {} more", notices.len() - LINES_PER_POST));
    }
    // Slack and its like would read these as links and mentions.
    let text = lines
        .join("\n")
        .replace('&', "&amp;")
        .replace('<', "&lt;")
        .replace('>', "&gt;")
        .replace('@', "@\u{200b}");
    serde_json::json!({"text": text, "notices": notices}).to_string()
}

fn line(notice: &Notice) -> String {
    let verb = match notice.event {
        NoticeKind::Started => "started",
        NoticeKind::Succeeded => "succeeded",
        NoticeKind::Failed => "failed",
        NoticeKind::Evicted => "was evicted",
        NoticeKind::Idle => "is idle",
    };
    let owner = notice.user.as_ref().map(|user| format!(" of {user}")).unwrap_or_default();
    let detail = notice
        .message
        .as_ref()
        .map(|message| format!(": {}", message.replace('\n', " ")))
        .unwrap_or_default();
    format!("{} {}/{}{owner} {verb}{detail}", notice.kind, notice.namespace, notice.name)
}
