//! The HTTP status code of each error kind. docs/api.md lists them for users.

use http::StatusCode;
use queueside_messaging::ErrorKind;

/// Returns the status code for `kind`. The gRPC status codes are derived from it.
pub fn to_status_code(kind: ErrorKind) -> StatusCode {
    match kind {
        ErrorKind::BadRequest => StatusCode::BAD_REQUEST,
        ErrorKind::NotGranted
        | ErrorKind::ReplyNotAllowed
        | ErrorKind::NotLocal
        | ErrorKind::BrokerDenied => StatusCode::FORBIDDEN,
        ErrorKind::UnknownName | ErrorKind::NotFound => StatusCode::NOT_FOUND,
        ErrorKind::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        ErrorKind::UploadTimeout => StatusCode::REQUEST_TIMEOUT,
        ErrorKind::Conflict | ErrorKind::RolledBack => StatusCode::CONFLICT,
        ErrorKind::Gone => StatusCode::GONE,
        ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        ErrorKind::ResponderError => StatusCode::FAILED_DEPENDENCY,
        ErrorKind::Busy => StatusCode::TOO_MANY_REQUESTS,
        ErrorKind::Unsupported => StatusCode::NOT_IMPLEMENTED,
        ErrorKind::ConnectionLost | ErrorKind::BrokerError => StatusCode::BAD_GATEWAY,
        ErrorKind::BrokerUnavailable | ErrorKind::DestinationMissing | ErrorKind::ShuttingDown => {
            StatusCode::SERVICE_UNAVAILABLE
        }
        ErrorKind::Timeout => StatusCode::GATEWAY_TIMEOUT,
        ErrorKind::QueueFull => StatusCode::INSUFFICIENT_STORAGE,
    }
}
