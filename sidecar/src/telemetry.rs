//! The log writer and the span exporter.

use opentelemetry::trace::TracerProvider;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::SdkTracerProvider;
use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

/// Writes JSON logs to stderr.
pub fn init_logging(level: Level) {
    let json_layer = tracing_subscriber::fmt::layer()
        .json()
        .flatten_event(true)
        .with_target(false)
        .with_writer(std::io::stderr);
    // Dependencies are limited to warnings, because their debug output contains headers and bodies.
    // A target matches by prefix, so "queueside" selects every crate of the workspace.
    let targets = Targets::new()
        .with_default(level.min(Level::WARN))
        .with_target("queueside", level);
    tracing_subscriber::registry()
        .with(json_layer)
        .with(targets)
        .init();
}

/// Starts the OTLP exporter if the `OTEL_*` variables enable it. Call it outside the async runtime, because
/// the exporter has its own thread and a blocking HTTP client.
pub fn init_span_exporter() -> anyhow::Result<Option<SdkTracerProvider>> {
    if !is_span_export_enabled() {
        return Ok(None);
    }
    // An error only means that a provider is already installed.
    let _ = create_tls_provider().install_default();
    let exporter = opentelemetry_otlp::SpanExporter::builder().with_http().build()?;
    let mut resource = Resource::builder();
    if !is_service_name_configured() {
        resource = resource.with_service_name(env!("CARGO_PKG_NAME"));
    }
    let provider = SdkTracerProvider::builder()
        .with_resource(resource.build())
        .with_batch_exporter(exporter)
        .build();
    queueside_messaging::trace::set_tracer(provider.tracer("queueside"));
    Ok(Some(provider))
}

fn is_span_export_enabled() -> bool {
    let has_endpoint = read_variable("OTEL_EXPORTER_OTLP_ENDPOINT").is_some()
        || read_variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT").is_some();
    let is_disabled = read_variable("OTEL_SDK_DISABLED")
        .is_some_and(|value| value.eq_ignore_ascii_case("true"))
        || read_variable("OTEL_TRACES_EXPORTER").is_some_and(|value| value == "none");
    has_endpoint && !is_disabled
}

fn is_service_name_configured() -> bool {
    read_variable("OTEL_SERVICE_NAME").is_some()
        || read_variable("OTEL_RESOURCE_ATTRIBUTES")
            .is_some_and(|attributes| attributes.contains("service.name="))
}

/// Reads an environment variable. OpenTelemetry treats an empty value as unset.
fn read_variable(name: &str) -> Option<String> {
    std::env::var(name).ok().filter(|value| !value.is_empty())
}

#[allow(deprecated, reason = "ring builds into a static binary without CMake")]
fn create_tls_provider() -> rustls::crypto::CryptoProvider {
    rustls::crypto::ring::default_provider()
}
