//! The `/v1` HTTP API.
//!
//! The OpenAPI document is generated from the handlers and their types, whose doc comments are its
//! descriptions. Operation ids and schema names are part of the API: every handler pins its `operation_id`,
//! and a renamed type pins its schema name with `#[schema(as = ...)]`.

mod jms_connections;
mod jms_paths;
mod jms_session_resources;
mod jms_sessions;
mod json_array;
mod management;
mod openapi;
mod problem;
mod query;
mod receive;
mod request;
mod response;
mod send;
mod settle;

use std::sync::Arc;

use axum::Router;
use axum::response::IntoResponse;
use axum::routing::get;
use http::header::CONTENT_TYPE;
use queueside_messaging::{Error, ErrorKind};
use utoipa::OpenApi;
use utoipa_axum::router::OpenApiRouter;
use utoipa_axum::routes;

pub use self::problem::ApiError;
pub use self::receive::receive_from_source;
pub use self::send::send_to_destination;
use crate::frontend::FrontendState;
use crate::http_common::headers::get_json_content_type;

#[derive(OpenApi)]
#[openapi(
    info(
        title = "queueside sidecar",
        description = "Messaging for the application in this pod.",
        license(name = "Apache-2.0")
    ),
    components(schemas(problem::ProblemBody))
)]
struct ApiDocument;

fn create_api_routes() -> OpenApiRouter<Arc<FrontendState>> {
    OpenApiRouter::with_openapi(ApiDocument::openapi())
        .routes(routes!(send::send_message))
        .routes(routes!(send::send_batch))
        .routes(routes!(send::send_request))
        .routes(routes!(receive::receive_message))
        .routes(routes!(receive::receive_batch))
        .routes(routes!(receive::browse_messages))
        .routes(routes!(settle::ack_delivery))
        .routes(routes!(settle::ack_batch))
        .routes(routes!(settle::nack_delivery))
        .routes(routes!(settle::reject_delivery))
        .routes(routes!(settle::extend_lease))
        .routes(routes!(settle::send_reply))
        .routes(routes!(management::list_pools))
        .routes(routes!(management::resize_pool))
        .routes(routes!(management::list_listeners))
        .routes(routes!(management::stop_listener))
        .routes(routes!(management::start_listener))
        .routes(routes!(management::start_drain))
        .routes(routes!(jms_connections::list_brokers))
        .routes(routes!(jms_connections::get_broker))
        .routes(routes!(
            jms_connections::list_connections,
            jms_connections::open_connection
        ))
        .routes(routes!(
            jms_connections::get_connection,
            jms_connections::close_connection
        ))
        .routes(routes!(jms_connections::start_connection))
        .routes(routes!(jms_connections::stop_connection))
        .routes(routes!(jms_connections::get_metadata))
        .routes(routes!(jms_connections::list_errors))
        .routes(routes!(jms_sessions::list_sessions, jms_sessions::open_session))
        .routes(routes!(jms_sessions::get_session, jms_sessions::close_session))
        .routes(routes!(jms_sessions::commit_session))
        .routes(routes!(jms_sessions::roll_back_session))
        .routes(routes!(jms_sessions::acknowledge_session))
        .routes(routes!(jms_sessions::recover_session))
        .routes(routes!(
            jms_session_resources::list_resources,
            jms_session_resources::create_resource
        ))
        .routes(routes!(
            jms_session_resources::get_resource,
            jms_session_resources::remove_resource
        ))
        .routes(routes!(jms_session_resources::send_with_producer))
        .routes(routes!(jms_session_resources::receive_from_consumer))
        .routes(routes!(jms_session_resources::receive_from_subscriber))
        .routes(routes!(jms_session_resources::list_browser_messages))
}

/// Creates the router for every path of the API.
pub fn create_router(state: Arc<FrontendState>) -> Router {
    let method_error = Error::new(
        ErrorKind::MethodNotAllowed,
        "method not allowed; the Allow header lists the methods of this path",
    );
    let path_error = Error::new(
        ErrorKind::NotFound,
        "unknown path; /v1/openapi.json lists the paths",
    );
    Router::from(create_api_routes())
        .route("/v1/openapi.json", get(get_openapi_document))
        .method_not_allowed_fallback(async move || ApiError(method_error))
        .fallback(async move || ApiError(path_error))
        .with_state(state)
}

async fn get_openapi_document() -> impl IntoResponse {
    let document = openapi::render_document(create_api_routes().into_openapi());
    ([(CONTENT_TYPE, get_json_content_type())], document)
}
