//! Derives the reason, source and time of a dead letter from what a broker or a sidecar recorded on it.
//!
//! The broker's own record has priority. A copy made by a sidecar carries no broker record, so if a message has
//! both, the broker's is the later one. Only the annotations that this broker writes count as its record; a sender
//! could have set any other.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use queueside_amqp::types::ValueRef;
use queueside_config::{Capabilities, DeadLetterRecord, DestinationKind, ReceiveConfig};

use super::annotations::{
    DUPLICATE_ID_ANNOTATION, REASON_ANNOTATION, SOURCE_ANNOTATION, TIME_ANNOTATION, USER_ID_ANNOTATION,
};
use crate::message::{DEAD_LETTER_REASON_PROPERTY, DeadLetterInfo, SimpleValue};

/// The start of the year 10000 in epoch milliseconds. RFC 3339 cannot represent it.
const MAX_EPOCH_MILLIS: u64 = 253_402_300_800_000;
const REJECTED: &str = "rejected";
const EXPIRED: &str = "expired";

/// The fields of one message that concern dead-lettering. Collecting them does not allocate.
#[derive(Default)]
pub struct DeadLetterFields<'a> {
    // Written by a sidecar.
    annotated_reason: Option<&'a str>,
    copy_reason: Option<&'a str>,
    copy_source: Option<&'a str>,
    copy_time: Option<SystemTime>,
    copy_duplicate_id: Option<&'a str>,
    copy_user_id: Option<&'a str>,
    // `DeadLetterRecord::DeathAnnotations`.
    death_reason: Option<&'a str>,
    death_queue: Option<&'a str>,
    death_time: Option<SystemTime>,
    // `DeadLetterRecord::OriginalQueue`.
    original_queue: Option<&'a str>,
    actual_expiry_time: Option<SystemTime>,
    // What a dead letter is inferred from with `DeadLetterRecord::None`.
    expiry_time: Option<SystemTime>,
    failure_cause: Option<&'a str>,
}

/// One record of a dead-lettering.
struct Record<'a> {
    reason: &'a str,
    queue: Option<&'a str>,
    time: Option<SystemTime>,
}

impl<'a> DeadLetterFields<'a> {
    pub fn read_annotation(&mut self, key: &str, value: ValueRef<'a>) {
        match key {
            REASON_ANNOTATION => self.annotated_reason = value.as_str(),
            SOURCE_ANNOTATION => self.copy_source = value.as_str(),
            TIME_ANNOTATION => self.copy_time = decode_time(value),
            DUPLICATE_ID_ANNOTATION => self.copy_duplicate_id = value.as_str(),
            USER_ID_ANNOTATION => self.copy_user_id = value.as_str(),
            "x-last-death-reason" => self.death_reason = value.as_str(),
            "x-last-death-queue" => self.death_queue = value.as_str(),
            "x-opt-deaths" => self.death_time = decode_last_death_time(value),
            "x-opt-ORIG-QUEUE" => self.original_queue = value.as_str(),
            "x-opt-ACTUAL-EXPIRY" => self.actual_expiry_time = decode_time(value),
            _ => {}
        }
    }

    /// Reads an application property. A broker uses properties for a message that was sent over another protocol.
    pub fn read_application_property(&mut self, name: &str, value: ValueRef<'a>) {
        match name {
            DEAD_LETTER_REASON_PROPERTY => self.copy_reason = value.as_str(),
            "_AMQ_ORIG_QUEUE" => self.original_queue = self.original_queue.or(value.as_str()),
            "_AMQ_ACTUAL_EXPIRY" => self.actual_expiry_time = self.actual_expiry_time.or(decode_time(value)),
            "dlqDeliveryFailureCause" => self.failure_cause = value.as_str(),
            _ => {}
        }
    }

    pub fn read_expiry_time(&mut self, absolute_expiry_time: ValueRef<'a>) {
        self.expiry_time = decode_time(absolute_expiry_time);
    }

    /// Returns true if a sidecar of any release made the message as a dead-letter copy.
    pub fn is_copy(&self) -> bool {
        self.copy_reason.is_some()
    }

    /// Returns the user id that a copy records. Any producer can write that annotation, so it is ignored unless the
    /// message was sent directly to a dead-letter queue.
    pub fn get_copy_user_id(&self, source: &ReceiveConfig) -> Option<&'a str> {
        let is_moved_by_broker = self.death_reason.is_some() || self.original_queue.is_some();
        self.copy_user_id
            .filter(|_| source.is_dead_letter_queue && !is_moved_by_broker)
    }

    /// Returns `None` if the message, which was received from `source`, is not a dead letter.
    pub fn resolve(&self, capabilities: &Capabilities, source: &ReceiveConfig) -> Option<DeadLetterInfo> {
        let record = match capabilities.dead_letter_record {
            DeadLetterRecord::DeathAnnotations => self.get_death_record().or_else(|| self.get_copy_record()),
            DeadLetterRecord::OriginalQueue => self
                .get_original_queue_record(source)
                .or_else(|| self.get_copy_record()),
            DeadLetterRecord::None => self.get_copy_record().or_else(|| self.infer_record(source)),
            DeadLetterRecord::Unknown => self
                .get_death_record()
                .or_else(|| self.get_original_queue_record(source))
                .or_else(|| self.get_copy_record()),
        }?;
        let prefix = capabilities.subscription_queue_prefix.as_deref();
        Some(DeadLetterInfo {
            reason: record.reason.to_owned(),
            source: record
                .queue
                .map(|queue| parse_subscription(queue, prefix).unwrap_or_else(|| queue.to_owned())),
            time: record.time,
            idempotency_key: self.copy_duplicate_id.map(parse_idempotency_key),
        })
    }

    fn get_death_record(&self) -> Option<Record<'a>> {
        let reason = match self.death_reason? {
            REJECTED => self.annotated_reason.unwrap_or(REJECTED),
            "delivery_limit" => "max-deliveries",
            reason => reason,
        };
        Some(Record {
            reason,
            queue: self.death_queue,
            time: self.death_time,
        })
    }

    /// This record has a time only for an expired message.
    fn get_original_queue_record(&self, source: &ReceiveConfig) -> Option<Record<'a>> {
        // A divert sets the same annotation as a rejection.
        let may_be_diverted = source.destination.kind == DestinationKind::Topic || source.is_fed_by_topics;
        let reason = if self.actual_expiry_time.is_some() {
            EXPIRED
        } else if self.original_queue.is_some() && !may_be_diverted {
            REJECTED
        } else {
            return None;
        };
        Some(Record {
            reason,
            queue: self.original_queue,
            time: self.actual_expiry_time,
        })
    }

    fn get_copy_record(&self) -> Option<Record<'a>> {
        Some(Record {
            reason: self.copy_reason.or(self.annotated_reason)?,
            queue: self.copy_source,
            time: self.copy_time,
        })
    }

    /// Infers a record for a message in a dead-letter queue with one source. A message that the broker moved after
    /// a rejection cannot be distinguished from one that a client sent there.
    fn infer_record<'b>(&self, source: &'b ReceiveConfig) -> Option<Record<'b>> {
        let queue = source.dead_letter_source.as_deref()?;
        let expiry_time = match self.failure_cause {
            Some(cause) => parse_expiry_time(cause),
            None => self.expiry_time.filter(|&time| time <= SystemTime::now()),
        };
        let reason = if expiry_time.is_some() { EXPIRED } else { REJECTED };
        Some(Record {
            reason,
            queue: Some(queue),
            time: expiry_time,
        })
    }
}

/// Removes a sidecar's scope, which starts with `namespace/name`, from a duplicate-detection id. The id of another
/// producer is unchanged.
pub fn parse_idempotency_key(duplicate_id: &str) -> String {
    duplicate_id
        .split_once(':')
        .filter(|(scope, _)| scope.contains('/'))
        .map_or(duplicate_id, |(_, key)| key)
        .to_owned()
}

/// Returns `namespace/name` if `queue` is named as [`Capabilities::subscription_queue_prefix`] describes.
fn parse_subscription(queue: &str, prefix: Option<&str>) -> Option<String> {
    let (subscription, _topic) = queue.strip_prefix(prefix?)?.split_once('.')?;
    let (namespace, escaped_name) = subscription.split_once('_')?;
    Some(format!("{namespace}/{}", escaped_name.replace("__", ".")))
}

/// Returns the expiry time in a `dlqDeliveryFailureCause`, if the cause is an expiry. ActiveMQ Classic clears the
/// message's own expiry time, unless it stores the message as AMQP bytes.
fn parse_expiry_time(failure_cause: &str) -> Option<SystemTime> {
    let (_, millis) = failure_cause.split_once("Message Expired. Expiration:")?;
    convert_epoch_millis(millis.parse().ok()?)
}

/// `deaths` is an array of maps, most recent first.
fn decode_last_death_time(deaths: ValueRef) -> Option<SystemTime> {
    let last_death = deaths.elements().ok()?.next()?.ok()?;
    decode_time(last_death.get("last-time")?)
}

/// Returns `None` for a time that RFC 3339 cannot represent, and for 0, which clients write for an absent one.
pub fn decode_time(value: ValueRef) -> Option<SystemTime> {
    let (SimpleValue::Timestamp(millis) | SimpleValue::Long(millis)) = value.to_simple_value()? else {
        return None;
    };
    convert_epoch_millis(millis)
}

fn convert_epoch_millis(millis: i64) -> Option<SystemTime> {
    let millis = u64::try_from(millis)
        .ok()
        .filter(|millis| (1..MAX_EPOCH_MILLIS).contains(millis))?;
    Some(UNIX_EPOCH + Duration::from_millis(millis))
}
