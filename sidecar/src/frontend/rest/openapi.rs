//! Completes the generated OpenAPI document with what many operations share: the error response, and the
//! headers of a message.

use utoipa::openapi::path::{Operation, ParameterBuilder, ParameterIn};
use utoipa::openapi::{
    ContentBuilder, HeaderBuilder, Object, OpenApi, Ref, RefOr, Required, ResponseBuilder, Type,
};

use super::problem::PROBLEM_JSON;

/// The name and description of a header.
type HeaderDoc = (&'static str, &'static str);

/// The headers of both sent and received messages.
const MESSAGE_HEADERS: &[HeaderDoc] = &[
    ("Queueside-Message-Id", "The message id. Generated if absent."),
    (
        "Queueside-Correlation-Id",
        "The correlation id. On a request, it defaults to the message id.",
    ),
    (
        "Queueside-Reply-To",
        "The reply-to address. On a send, a destination name from the Endpoint.",
    ),
    (
        "Queueside-Subject",
        "The subject (JMSType), by which a Topic with `routing: Subject` routes. A received message without one has its routing key.",
    ),
    ("Queueside-Type", "The AMQP 0-9-1 property `type`."),
    ("Queueside-App-Id", "The AMQP 0-9-1 property `app_id`."),
    (
        "Queueside-Priority",
        "The priority, from 0 to 9. A received or forwarded message can have up to 255.",
    ),
    ("Queueside-TTL", "The time to live, such as 30s."),
    ("Queueside-Group", "The message group (JMSXGroupID)."),
    (
        "Queueside-Content-Encoding",
        "The encoding of the body. The sidecar does not decode it.",
    ),
    (
        "Queueside-Properties",
        "The application properties, as one JSON object.",
    ),
    (
        "Idempotency-Key",
        "The broker discards a later message with the same key.",
    ),
    ("traceparent", "W3C trace context."),
    ("tracestate", "W3C trace context."),
];
const SEND_HEADERS: &[HeaderDoc] = &[
    ("Queueside-Delay", "The delay before delivery, such as 30s."),
    ("Content-Encoding", "The same as Queueside-Content-Encoding."),
];
const TRANSACTION_HEADERS: &[HeaderDoc] = &[(
    "Queueside-Session",
    "The token that a transacted handler received. The send joins that handler's transaction.",
)];
const RECEIVE_HEADERS: &[HeaderDoc] = &[
    ("Queueside-Delivery-Count", "1 for the first delivery."),
    ("Queueside-Timestamp", "The creation time, in RFC 3339 format."),
    ("Queueside-User-Id", "The user who sent the message."),
    (
        "Queueside-Dead-Letter-Reason",
        "The reason why the message was dead-lettered.",
    ),
    (
        "Queueside-Dead-Letter-Source",
        "The source queue of a dead letter, or its subscription as `namespace/name`.",
    ),
    (
        "Queueside-Dead-Letter-Time",
        "When the message was dead-lettered, in RFC 3339 format.",
    ),
    (
        "Queueside-Dead-Letter-Idempotency-Key",
        "The idempotency key of a dead letter's original send.",
    ),
];
const REPLY_HEADERS: &[HeaderDoc] = &[(
    "Queueside-Dropped",
    "`replyTo` if the request was a forwarded message, whose reply-to the sidecar replaced with its own.",
)];
const LEASE_HEADERS: &[HeaderDoc] = &[("Queueside-Delivery", "The token that settles the message.")];

/// Adds the shared parts to `api`, and returns it as JSON.
pub fn render_document(mut api: OpenApi) -> String {
    let content = ContentBuilder::new()
        .schema(Some(Ref::from_schema_name("Problem")))
        .build();
    let error_response = ResponseBuilder::new()
        .description("An error.")
        .content(PROBLEM_JSON, content)
        .build();
    for path in api.paths.paths.values_mut() {
        let operations = [&mut path.get, &mut path.post, &mut path.patch, &mut path.delete];
        for operation in operations.into_iter().flatten() {
            let responses = &mut operation.responses.responses;
            responses.insert("default".into(), error_response.clone().into());
            add_request_headers(operation);
            add_response_headers(operation);
        }
    }
    api.to_json().unwrap_or_default()
}

fn add_request_headers(operation: &mut Operation) {
    let headers = match operation.operation_id.as_deref().unwrap_or_default() {
        "send" => [MESSAGE_HEADERS, SEND_HEADERS, TRANSACTION_HEADERS].concat(),
        "send_batch" => TRANSACTION_HEADERS.to_vec(),
        "produce" | "reply" | "request" => [MESSAGE_HEADERS, SEND_HEADERS].concat(),
        _ => return,
    };
    let parameters = operation.parameters.get_or_insert_default();
    for (name, description) in headers {
        let parameter = ParameterBuilder::new()
            .name(name)
            .parameter_in(ParameterIn::Header)
            .required(Required::False)
            .description(Some(description))
            .schema(Some(Object::with_type(Type::String)));
        parameters.push(parameter.build().into());
    }
}

fn add_response_headers(operation: &mut Operation) {
    let headers = match operation.operation_id.as_deref().unwrap_or_default() {
        "receive" => [MESSAGE_HEADERS, RECEIVE_HEADERS, LEASE_HEADERS].concat(),
        "request" => [MESSAGE_HEADERS, RECEIVE_HEADERS, REPLY_HEADERS].concat(),
        "consume" | "consume_subscription" => [MESSAGE_HEADERS, RECEIVE_HEADERS].concat(),
        _ => return,
    };
    let Some(RefOr::T(response)) = operation.responses.responses.get_mut("200") else {
        return;
    };
    for (name, description) in headers {
        let header = HeaderBuilder::new()
            .schema(Some(Object::with_type(Type::String)))
            .description(Some(description));
        response.headers.insert(name.into(), header.build().into());
    }
}

#[cfg(test)]
mod tests {
    use http::{HeaderMap, HeaderName, HeaderValue};
    use queueside_messaging::message::Message;

    use super::*;
    use crate::frontend::rest::create_api_routes;
    use crate::http_common::headers::parse_message_headers;

    #[test]
    fn every_documented_send_header_sets_a_message_field() {
        let api: serde_json::Value = render_document(create_api_routes().into_openapi())
            .parse()
            .unwrap();
        let parameters = api["paths"]["/v1/send/{name}"]["post"]["parameters"]
            .as_array()
            .unwrap();
        let names: Vec<&str> = parameters
            .iter()
            .filter(|parameter| parameter["in"] == "header" && parameter["name"] != "Queueside-Session")
            .map(|parameter| parameter["name"].as_str().unwrap())
            .collect();
        assert_eq!(names.len(), MESSAGE_HEADERS.len() + SEND_HEADERS.len());

        for name in names {
            let sets_field = |value| {
                let header = (
                    HeaderName::try_from(name).unwrap(),
                    HeaderValue::from_static(value),
                );
                parse_message_headers(&HeaderMap::from_iter([header]))
                    .is_ok_and(|message| message != Message::default())
            };
            assert!(["5", "5s", r#"{"a":1}"#].into_iter().any(sets_field), "{name}");
        }
    }
}
