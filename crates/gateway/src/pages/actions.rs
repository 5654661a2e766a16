//! The pages that change something.

use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Form};
use berth_api::{Manifest, NodeAction, QueueAction};
use berth_dashboard::forms::{self, DryRun};
use berth_dashboard::{node_url, queue_url};
use berth_manifest::{Input, locate, text};
use berth_model::access::TokenRole;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{ErrorPage, PageRequest, PageResult};
use crate::error::ApiError;
use crate::nodes::DrainOptions;
use crate::writes::{ApplyOptions, DeleteOptions};
use crate::{Gateway, GatewayState, nodes, queues, writes};

const WRITERS: [TokenRole; 2] = [TokenRole::Administrator, TokenRole::User];

/// The fields of all the forms. Each form sends only some.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct FormFields {
    csrf: String,
    manifest: String,
    for_real: bool,
    force: bool,
    uid: String,
}

/// Redirects after an action, to a page that shows the action's result.
fn redirect_after_action(gateway: &Gateway, next: &str) -> Result<Redirect, ErrorPage> {
    gateway.dashboard.invalidate_cluster();
    Ok(Redirect::to(next))
}

pub async fn editor(request: PageRequest) -> PageResult {
    request.auth.require(&WRITERS, "change anything")?;
    request.show(forms::submit(&request.viewer, "", None))
}

pub async fn submit(
    State(gateway): GatewayState,
    request: PageRequest,
    Form(form): Form<FormFields>,
) -> Result<Response, ErrorPage> {
    request.check_csrf(&form.csrf)?;
    let caller = request.auth.require(&WRITERS, "change anything")?;
    let respond = |status: StatusCode, outcome| {
        Ok((status, request.show(forms::submit(&request.viewer, &form.manifest, Some(outcome)))?)
            .into_response())
    };
    let mut input = Input::default();
    let read =
        berth_manifest::read("the text", form.manifest.as_bytes(), Default::default(), &mut input)
            .and_then(|()| {
                berth_manifest::set_namespace(
                    &mut input.documents,
                    None,
                    caller.namespaces.first().map(String::as_str),
                )
            });
    if let Err(error) = read {
        return respond(StatusCode::UNPROCESSABLE_ENTITY, Err(error.to_string()));
    }
    if input.documents.is_empty() {
        let problem = "There is no object in the text.".to_owned();
        return respond(StatusCode::UNPROCESSABLE_ENTITY, Err(problem));
    }
    let documents = &input.documents;
    let lines = documents.iter().flat_map(|document| [&*document.json, "\n"]).collect();
    let options = ApplyOptions { dry_run: !form.for_real };
    match writes::apply_lines(gateway.clone(), request.auth.clone(), lines, options).await {
        Err(ApiError { status, problem }) => respond(
            status,
            Err(problem.refusal.map_or(problem.message, |refusal| locate(documents, &refusal))),
        ),
        Ok(response) => {
            let objects = documents
                .iter()
                .map(|document| serde_json::from_str::<Value>(&document.json).unwrap_or_default());
            let Some(forecast) = response.forecast else {
                return Ok(redirect_after_action(
                    &gateway,
                    &berth_dashboard::url_after_submitting(objects),
                )?
                .into_response());
            };
            let names = objects.map(|object| {
                format!("{} {}", text(&object["kind"]), text(&object["metadata"]["name"]))
            });
            let warnings = input
                .warnings
                .iter()
                .cloned()
                .chain(response.warnings.iter().map(|warning| locate(documents, warning)))
                .collect();
            respond(
                StatusCode::OK,
                Ok(DryRun {
                    results: names.zip(response.results.into_iter().map(Into::into)).collect(),
                    warnings,
                    forecast,
                }),
            )
        }
    }
}

pub async fn confirm_delete(
    State(gateway): GatewayState,
    request: PageRequest,
    Path((namespace, name)): Path<(String, String)>,
) -> PageResult {
    request.auth.require(&WRITERS, "change anything")?;
    let uid = gateway.find_pod(&request, &namespace, &name).await?.stored.uid;
    request.show(forms::confirm_deletion(&request.viewer, &namespace, &name, &uid.to_string()))
}

pub async fn delete(
    State(gateway): GatewayState,
    request: PageRequest,
    Path((namespace, name)): Path<(String, String)>,
    Form(form): Form<FormFields>,
) -> Result<Redirect, ErrorPage> {
    request.check_csrf(&form.csrf)?;
    if gateway.find_pod(&request, &namespace, &name).await?.stored.uid.to_string() != form.uid {
        return Err(ApiError::new(
            StatusCode::CONFLICT,
            "another pod has that name by now, so nothing was deleted",
        )
        .into());
    }
    let pod = json!(Manifest::named("v1", "Pod", Some(&namespace), &name)).to_string();
    let options = Query(DeleteOptions { force: false });
    let _ = writes::delete(
        State(gateway.clone()),
        Extension(request.auth),
        options,
        HeaderMap::new(),
        pod.into(),
    )
    .await?;
    redirect_after_action(&gateway, "/pods")
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Drain {
    Drain,
}

pub async fn confirm_drain(
    request: PageRequest,
    Path((node, Drain::Drain)): Path<(String, Drain)>,
) -> PageResult {
    request.auth.require(&[TokenRole::Administrator], "change a node")?;
    request.show(forms::confirm_drain(&request.viewer, &node))
}

pub async fn maintain(
    State(gateway): GatewayState,
    request: PageRequest,
    path: Path<(String, NodeAction)>,
    Form(form): Form<FormFields>,
) -> Result<Redirect, ErrorPage> {
    request.check_csrf(&form.csrf)?;
    let next = node_url(&path.0.0);
    let options = Query(DrainOptions { reason: String::new(), force: form.force });
    let _ = nodes::maintain(State(gateway.clone()), Extension(request.auth), path, options).await?;
    redirect_after_action(&gateway, &next)
}

pub async fn set_queue_mode(
    State(gateway): GatewayState,
    request: PageRequest,
    path: Path<(String, QueueAction)>,
    Form(form): Form<FormFields>,
) -> Result<Redirect, ErrorPage> {
    request.check_csrf(&form.csrf)?;
    let next = queue_url(&path.0.0);
    let _ =
        queues::set_mode(State(gateway.clone()), Extension(request.auth), path, HeaderMap::new())
            .await?;
    redirect_after_action(&gateway, &next)
}
