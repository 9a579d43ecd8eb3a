//! The gRPC front end: routes a request to `queueside.v1.Messaging`, to health checking or to reflection.

mod consume;
mod convert;
mod publish;
mod reader;
mod service;
mod writer;

use std::sync::Arc;

use axum::body::Body;
use http::header::CONTENT_TYPE;
use http::{Request, Response};
use hyper::body::Incoming;
use queueside_messaging::Error;
use tonic::Status;
use tonic_health::ServingStatus;
use tonic_health::pb::health_server::{self, HealthServer};
use tonic_health::server::{HealthReporter, HealthService};
use tower_service::Service;

use self::convert::to_status;
use self::service::MessagingService;
use crate::frontend::FrontendState;

#[allow(
    clippy::large_enum_variant,
    clippy::enum_variant_names,
    reason = "generated code"
)]
mod proto {
    tonic::include_proto!("queueside.v1");
    pub const DESCRIPTORS: &[u8] = tonic::include_file_descriptor_set!("descriptors");
}

const SERVICE_NAME: &str = "queueside.v1.Messaging";
/// The limit for a health or reflection request, which holds only a name and has no permit.
const MAX_QUERY_BYTES: usize = 4096;

/// Returns true if `request` is for this front end.
pub fn is_grpc_request<B>(request: &Request<B>) -> bool {
    // In the REST API, `Content-Type` describes the message, and may have any value.
    if request.uri().path().starts_with("/v1/") {
        return false;
    }
    // The gRPC specification identifies its requests by this prefix.
    let content_type = request.headers().get(CONTENT_TYPE);
    content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// Creates the response to a request that was rejected before routing.
pub fn create_error_response(error: Error) -> Response<Body> {
    to_status(error).into_http()
}

/// The gRPC services of the sidecar.
pub struct GrpcFrontend {
    messaging_service: MessagingService,
    health_reporter: HealthReporter,
}

impl GrpcFrontend {
    pub fn new(state: &Arc<FrontendState>) -> Self {
        Self {
            messaging_service: MessagingService::new(state),
            health_reporter: HealthReporter::new(),
        }
    }

    pub async fn handle_request(&self, request: Request<Incoming>) -> Response<Body> {
        self.call_service(request).await.unwrap_or_else(Status::into_http)
    }

    /// The health and reflection services are created for each request, so that they use no memory when idle.
    async fn call_service(&self, request: Request<Incoming>) -> Result<Response<Body>, Status> {
        let path = request.uri().path().trim_start_matches('/');
        let (service_name, _) = path.split_once('/').unwrap_or_default();
        let to_internal_error = |error: tonic_reflection::server::Error| Status::internal(error.to_string());
        let Ok(response) = match service_name {
            SERVICE_NAME => return self.messaging_service.call_method(request).await,
            health_server::SERVICE_NAME => {
                // Always serving, like /healthz: a broker outage must not restart the pod.
                self.health_reporter
                    .set_service_status(SERVICE_NAME, ServingStatus::Serving)
                    .await;
                let service = HealthService::from_health_reporter(self.health_reporter.clone());
                let mut server = HealthServer::new(service).max_decoding_message_size(MAX_QUERY_BYTES);
                server.call(request).await
            }
            "grpc.reflection.v1.ServerReflection" => {
                let service = configure_reflection().build_v1().map_err(to_internal_error)?;
                service
                    .max_decoding_message_size(MAX_QUERY_BYTES)
                    .call(request)
                    .await
            }
            "grpc.reflection.v1alpha.ServerReflection" => {
                let service = configure_reflection()
                    .build_v1alpha()
                    .map_err(to_internal_error)?;
                service
                    .max_decoding_message_size(MAX_QUERY_BYTES)
                    .call(request)
                    .await
            }
            _ => {
                return Err(Status::unimplemented(format!(
                    "unknown service; expected {SERVICE_NAME}"
                )));
            }
        };
        Ok(response.map(Body::new))
    }
}

fn configure_reflection() -> tonic_reflection::server::Builder<'static> {
    tonic_reflection::server::Builder::configure()
        .register_encoded_file_descriptor_set(proto::DESCRIPTORS)
        .register_encoded_file_descriptor_set(tonic_health::pb::FILE_DESCRIPTOR_SET)
}
