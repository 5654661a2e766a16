//! The pages that change something.

use axum::extract::{Path, Query, State};
use axum::http::{HeaderMap, StatusCode};
use axum::response::{IntoResponse, Redirect, Response};
use axum::{Extension, Form};
use berth_dashboard::forms::{self, Tried};
use berth_dashboard::{node_url, queue_url};
use berth_manifest::{Input, locate, text};
use berth_model::access::TokenRole;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Problem, Shown, Visit};
use crate::api::{NodeAction, QueueAction};
use crate::error::ApiError;
use crate::nodes::DrainOptions;
use crate::writes::{ApplyOptions, DeleteOptions};
use crate::{Gateway, Shared, nodes, queues, writes};

const WRITERS: [TokenRole; 2] = [TokenRole::Administrator, TokenRole::User];

/// Of every form.
#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Fields {
    csrf: String,
    manifest: String,
    for_real: bool,
    force: bool,
    uid: String,
}

fn done(gateway: &Gateway, next: &str) -> Result<Redirect, Problem> {
    gateway.dashboard.note_action();
    Ok(Redirect::to(next))
}

pub async fn editor(visit: Visit) -> Shown {
    visit.session.require(&WRITERS, "change anything")?;
    visit.show(forms::submit(&visit.viewer, "", None))
}

pub async fn submit(
    State(gateway): Shared,
    visit: Visit,
    Form(form): Form<Fields>,
) -> Result<Response, Problem> {
    visit.check(&form.csrf)?;
    let caller = visit.session.require(&WRITERS, "change anything")?;
    let answer = |status: StatusCode, outcome| {
        Ok((status, visit.show(forms::submit(&visit.viewer, &form.manifest, Some(outcome)))?)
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
    if let Some(problem) = read
        .err()
        .map(|error| error.to_string())
        .or(input.documents.is_empty().then(|| "There is no object in the text.".to_owned()))
    {
        return answer(StatusCode::UNPROCESSABLE_ENTITY, Err(problem));
    }
    let documents = &input.documents;
    let lines = documents.iter().flat_map(|document| [&*document.json, "\n"]).collect();
    let options = ApplyOptions { dry_run: !form.for_real };
    match writes::apply_lines(gateway.clone(), visit.session.clone(), lines, options).await {
        Err(ApiError { status, problem }) => answer(
            status,
            Err(problem.refusal.map_or(problem.message, |refusal| locate(documents, &refusal))),
        ),
        Ok(changed) => {
            let objects = documents
                .iter()
                .map(|document| serde_json::from_str::<Value>(&document.json).unwrap_or_default());
            let Some(forecast) = changed.forecast else {
                return Ok(done(&gateway, &berth_dashboard::page_after_submitting(objects))?
                    .into_response());
            };
            let names = objects.map(|object| {
                format!("{} {}", text(&object["kind"]), text(&object["metadata"]["name"]))
            });
            let warnings = input
                .warnings
                .iter()
                .cloned()
                .chain(changed.warnings.iter().map(|warning| locate(documents, warning)))
                .collect();
            answer(
                StatusCode::OK,
                Ok(Tried {
                    results: names.zip(changed.results.into_iter().map(Into::into)).collect(),
                    warnings,
                    forecast,
                }),
            )
        }
    }
}

pub async fn ask_to_delete(
    State(gateway): Shared,
    visit: Visit,
    Path((namespace, name)): Path<(String, String)>,
) -> Shown {
    visit.session.require(&WRITERS, "change anything")?;
    let uid = gateway.find_pod(&visit, &namespace, &name).await?.stored.uid;
    visit.show(forms::confirm_deletion(&visit.viewer, &namespace, &name, &uid.to_string()))
}

pub async fn delete(
    State(gateway): Shared,
    visit: Visit,
    Path((namespace, name)): Path<(String, String)>,
    Form(form): Form<Fields>,
) -> Result<Redirect, Problem> {
    visit.check(&form.csrf)?;
    if gateway.find_pod(&visit, &namespace, &name).await?.stored.uid.to_string() != form.uid {
        return Err(ApiError::new(
            StatusCode::CONFLICT,
            "another pod has that name by now, so nothing was deleted",
        )
        .into());
    }
    let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"namespace": namespace, "name": name}}).to_string();
    let options = Query(DeleteOptions { force: false });
    drop(
        writes::delete(
            State(gateway.clone()),
            Extension(visit.session),
            options,
            HeaderMap::new(),
            pod.into(),
        )
        .await?,
    );
    done(&gateway, "/pods")
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Drain {
    Drain,
}

pub async fn ask_to_drain(
    visit: Visit,
    Path((node, Drain::Drain)): Path<(String, Drain)>,
) -> Shown {
    visit.session.require(&[TokenRole::Administrator], "change a node")?;
    visit.show(forms::confirm_drain(&visit.viewer, &node))
}

pub async fn maintain(
    State(gateway): Shared,
    visit: Visit,
    path: Path<(String, NodeAction)>,
    Form(form): Form<Fields>,
) -> Result<Redirect, Problem> {
    visit.check(&form.csrf)?;
    let next = node_url(&path.0.0);
    drop(
        nodes::maintain(
            State(gateway.clone()),
            Extension(visit.session),
            path,
            Query(DrainOptions { force: form.force }),
        )
        .await?,
    );
    done(&gateway, &next)
}

pub async fn pause(
    State(gateway): Shared,
    visit: Visit,
    path: Path<(String, QueueAction)>,
    Form(form): Form<Fields>,
) -> Result<Redirect, Problem> {
    visit.check(&form.csrf)?;
    let next = queue_url(&path.0.0);
    drop(
        queues::set_mode(State(gateway.clone()), Extension(visit.session), path, HeaderMap::new())
            .await?,
    );
    done(&gateway, &next)
}
