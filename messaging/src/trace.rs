//! Spans that follow OpenTelemetry's messaging conventions.
//!
//! The embedding program owns the exporter. Until it calls [`set_tracer`], spans cost nothing and a message's
//! trace context passes through unchanged.

use std::collections::HashMap;
use std::sync::OnceLock;
use std::time::SystemTime;

use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanKind, Status, TraceContextExt, Tracer};
use opentelemetry::{Context, KeyValue};
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::SdkTracer;

use crate::error::Error;
use crate::message::Message;

static TRACER: OnceLock<SdkTracer> = OnceLock::new();

/// Enables spans. Only the first call has an effect.
pub fn set_tracer(tracer: SdkTracer) {
    let _ = TRACER.set(tracer);
}

#[derive(Clone, Copy)]
pub(crate) enum Operation {
    Send,
    /// Holds the time at which the caller started to wait.
    Receive(SystemTime),
    Process,
}

/// A span that ends when it is dropped. It is empty unless a tracer is set.
pub(crate) struct Span(Option<Box<Context>>);

impl Span {
    /// Starts a child of the trace context in `message`, and replaces that context with the new span's.
    pub fn start(operation: Operation, system: &str, destination: &str, message: &mut Message) -> Self {
        let Some(tracer) = TRACER.get() else {
            return Self(None);
        };
        let propagator = TraceContextPropagator::new();
        let mut carrier = HashMap::new();
        for (name, value) in [
            ("traceparent", &message.traceparent),
            ("tracestate", &message.tracestate),
        ] {
            if let Some(value) = value {
                carrier.insert(name.to_owned(), value.clone());
            }
        }
        let parent = propagator.extract_with_context(&Context::new(), &carrier);

        let (operation_name, kind, start_time) = match operation {
            Operation::Send => ("send", SpanKind::Producer, SystemTime::now()),
            Operation::Receive(start_time) => ("receive", SpanKind::Client, start_time),
            Operation::Process => ("process", SpanKind::Consumer, SystemTime::now()),
        };
        let span = tracer
            .span_builder(format!("{operation_name} {destination}"))
            .with_kind(kind)
            .with_start_time(start_time)
            .with_attributes(build_attributes(operation_name, system, destination, message))
            .start_with_context(tracer, &parent);
        let context = parent.with_span(span);

        propagator.inject_context(&context, &mut carrier);
        message.traceparent = carrier.remove("traceparent");
        message.tracestate = carrier.remove("tracestate").filter(|state| !state.is_empty());
        Self(Some(Box::new(context)))
    }

    pub fn is_exported() -> bool {
        TRACER.get().is_some()
    }

    pub fn set_error(&self, error_type: &'static str, description: &str) {
        if let Some(context) = &self.0 {
            let span = context.span();
            span.set_attribute(KeyValue::new("error.type", error_type));
            span.set_status(Status::error(description.to_owned()));
        }
    }

    pub fn record_result<T>(&self, result: &Result<T, Error>) {
        if let Err(error) = result {
            self.set_error(error.kind.as_str(), &error.detail);
        }
    }
}

fn build_attributes(
    operation_name: &'static str,
    system: &str,
    destination: &str,
    message: &Message,
) -> Vec<KeyValue> {
    let mut attributes = vec![
        KeyValue::new("messaging.system", system.to_ascii_lowercase()),
        KeyValue::new("messaging.operation.name", operation_name),
        KeyValue::new("messaging.operation.type", operation_name),
        KeyValue::new("messaging.destination.name", destination.to_owned()),
        KeyValue::new("messaging.message.body.size", message.body.len() as i64),
    ];
    for (key, id) in [
        ("messaging.message.id", &message.id),
        ("messaging.message.conversation_id", &message.correlation_id),
    ] {
        if let Some(id) = id {
            attributes.push(KeyValue::new(key, id.clone().into_text()));
        }
    }
    attributes
}
