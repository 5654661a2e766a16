//! Every route, and the OpenAPI document that is made from them.

use std::sync::Arc;

use axum::extract::DefaultBodyLimit;
use axum::routing::get;
use axum::{Json, Router, middleware};
use berth_api::{Problem, Resource};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityRequirement, SecurityScheme};
use utoipa::openapi::{Content, Ref, ResponseBuilder};
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

use crate::error::{ApiError, as_problem};
use crate::login::sso;
use crate::secrets::{attachments, inputs};
use crate::{
    Gateway, address, agents, auth, capacity_api, forecast, jobs, lists, logs, nodes, observe,
    overview, pages, queues, streams, tokens, usage, watch, writes,
};

/// The limit for bodies that are read whole. `apply` and `delete` stream theirs, under other
/// limits.
const BODY_BYTES_MAX: usize = 64 << 10;

#[derive(OpenApi)]
#[openapi(
    info(title = "Berth", description = "A GPU cluster scheduler. Every error is a Problem."),
    components(schemas(Problem, Resource))
)]
struct Document;

pub fn router(gateway: Arc<Gateway>) -> Router {
    let for_agents = OpenApiRouter::new()
        .routes(routes!(agents::desired_state))
        .routes(routes!(agents::report))
        .routes(routes!(agents::output))
        .routes(routes!(inputs::inputs))
        .routes(routes!(inputs::attachment))
        .routes(routes!(inputs::store_result))
        .layer(DefaultBodyLimit::max(berth_model::limits::REPORT_BYTES));
    let for_jobs = OpenApiRouter::new()
        .routes(routes!(jobs::reports::list, jobs::submit::submit))
        .routes(routes!(jobs::reports::report))
        .routes(routes!(jobs::control))
        .routes(routes!(jobs::edit::edit))
        .routes(routes!(jobs::records::list))
        .routes(routes!(jobs::records::report_steps))
        .routes(routes!(attachments::store))
        .routes(routes!(attachments::get_result, attachments::delete_result))
        .routes(routes!(streams::open))
        .layer(DefaultBodyLimit::max(jobs::BODY_BYTES_MAX));
    let mut authenticated = OpenApiRouter::with_openapi(Document::openapi())
        .routes(routes!(writes::apply))
        .routes(routes!(writes::delete))
        .routes(routes!(lists::list))
        .routes(routes!(watch::watch))
        .routes(routes!(forecast::explain))
        .routes(routes!(forecast::defrag))
        .routes(routes!(forecast::snapshot))
        .routes(routes!(usage::usage))
        .routes(routes!(overview::status))
        .routes(routes!(overview::audit, overview::fix))
        .routes(routes!(overview::targets))
        .routes(routes!(overview::metrics))
        .routes(routes!(tokens::list, tokens::create))
        .routes(routes!(tokens::revoke))
        .routes(routes!(tokens::resume))
        .routes(routes!(tokens::whoami))
        .routes(routes!(address::get, address::open))
        .routes(routes!(pages::login::link))
        .routes(routes!(logs::logs))
        .routes(routes!(logs::interrupt))
        .routes(routes!(nodes::maintain))
        .routes(routes!(nodes::top))
        .routes(routes!(queues::set_mode))
        .merge(for_agents)
        .merge(for_jobs)
        .merge(capacity_api::router().layer(DefaultBodyLimit::max(capacity_api::BODY_BYTES_MAX)))
        .fallback(async || ApiError::not_found("there is no such route"))
        .layer(middleware::from_fn_with_state(gateway.clone(), auth::require_token));
    describe_tokens_and_errors(authenticated.get_openapi_mut());

    let (routes, document) = authenticated
        .routes(routes!(overview::healthz))
        .routes(routes!(overview::readyz))
        .routes(routes!(sso::begin_on_device))
        .routes(routes!(sso::poll))
        .routes(routes!(streams::join))
        .split_for_parts();
    let document = Json(Arc::new(document));
    routes
        .route("/openapi.json", get(async move || document))
        .layer(DefaultBodyLimit::max(BODY_BYTES_MAX))
        .layer(middleware::map_response(as_problem))
        .merge(pages::router(&gateway))
        .layer(middleware::from_fn(observe::observe))
        .with_state(gateway)
}

fn describe_tokens_and_errors(document: &mut utoipa::openapi::OpenApi) {
    document.info.license = None;
    let scheme = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    document.components.get_or_insert_default().add_security_scheme("token", scheme);
    let errors = [
        ("401", "The token is missing, unknown, expired or revoked."),
        ("403", "The token may not do this."),
        ("429", "Too many calls. Try again after `Retry-After`."),
        ("4XX", "The request is wrong, and nothing was changed."),
        ("503", "Postgres or a service is away. The call is safe to repeat."),
    ];
    let paths = document.paths.paths.values_mut();
    for operation in
        paths.flat_map(|path| [&mut path.get, &mut path.post, &mut path.delete]).flatten()
    {
        operation.security = Some(vec![SecurityRequirement::new("token", [""; 0])]);
        for (status, meaning) in errors {
            let problem = Content::new(Some(Ref::from_schema_name("Problem")));
            let response =
                ResponseBuilder::new().description(meaning).content("application/json", problem);
            operation.responses.responses.insert(status.to_owned(), response.build().into());
        }
    }
}
