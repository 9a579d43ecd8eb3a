//! Generates address settings, existing queues and diverts on Artemis, for the property in `message_safety`.

use e2e::harness::TestContext;
use fastrand::Rng;

use crate::artemis_setup::{create_divert_on, create_queue_on, merge_fields, set_address_settings_on};
use crate::message_safety::{self, QUEUE, Scenario};
use crate::prelude::*;

/// A queue of the administrator's, which may be the inherited dead-letter and expiry address.
const FOREIGN_QUEUE: &str = "failed";

/// Wildcard settings, each with the name by which an adopted address may be refused for it, if it may.
const WILDCARD_SETTINGS: [(&str, Option<&str>); 16] = [
    (
        "addressFullMessagePolicy: DROP, maxSizeMessages: 5",
        Some("addressFullMessagePolicy"),
    ),
    ("addressFullMessagePolicy: FAIL, maxSizeMessages: 8", None),
    (
        "maxSizeMessages: 3, pageLimitMessages: 4, pageFullMessagePolicy: DROP",
        Some("pageFullMessagePolicy"),
    ),
    ("maxSizeMessages: 3", None),
    ("expiryDelay: 700", None),
    ("maxExpiryDelay: 700", None),
    ("noExpiry: true", None),
    ("maxDeliveryAttempts: 2", None),
    ("redeliveryDelay: 20, redeliveryMultiplier: 1.0", None),
    ("defaultRingSize: 2, defaultPurgeOnNoConsumers: true", None),
    (
        "defaultLastValueQueue: true, defaultLastValueKey: JMSPriority",
        None,
    ),
    (
        "defaultNonDestructive: true, defaultConsumersBeforeDispatch: 3",
        None,
    ),
    (
        "autoDeleteCreatedQueues: true, autoDeleteQueuesMessageCount: -1",
        None,
    ),
    (
        "autoCreateDeadLetterResources: true, autoCreateExpiryResources: true",
        None,
    ),
    ("configDeleteAddresses: FORCE, configDeleteQueues: FORCE", None),
    (
        "sendToDLAOnNoRoute: true, idCacheSize: 0, enableIngressTimestamp: true",
        None,
    ),
];

/// Attributes of an existing queue, each with the name by which it must be refused, if it must.
const QUEUE_ATTRIBUTES: [(&str, Option<&str>); 10] = [
    ("", None),
    ("exclusive: true", None),
    ("max-consumers: 4, group-rebalance: true", None),
    ("auto-delete: true, auto-delete-delay: 600000", None),
    ("ring-size: 4", Some("ring-size")),
    ("purge-on-no-consumers: true", Some("purge-on-no-consumers")),
    (
        "auto-delete: true, auto-delete-message-count: -1",
        Some("auto-delete"),
    ),
    ("enabled: false", Some("enabled")),
    ("filter-string: \"color = 'red'\"", Some("filter")),
    ("durable: false", Some("durable")),
];

pub fn add(suite: &mut Suite) {
    message_safety::add_for_broker(suite, Artemis, |context, rng| {
        Box::pin(generate_scenario(context, rng))
    });
}

async fn generate_scenario(context: &TestContext, rng: &mut Rng) -> Result<Scenario> {
    let broker = &context.broker;
    let [queue, foreign_queue] = [QUEUE, FOREIGN_QUEUE].map(|name| context.get_name_on_broker(name));
    let mut lossy_settings = Vec::new();
    create_queue_on(broker, &foreign_queue, "").await?;
    let existing_queue = if rng.bool() {
        rng.choice(QUEUE_ATTRIBUTES)
    } else {
        None
    };
    if let Some((attributes, lossy_attribute)) = existing_queue {
        create_queue_on(broker, &queue, attributes).await?;
        lossy_settings.extend(lossy_attribute);
    }

    // The test broker's own DLQ and ExpiryQueue are shared with other tests, so each case replaces them.
    let targets = [
        foreign_queue.clone(),
        foreign_queue.clone(),
        String::new(),
        context.get_name_on_broker("missing"),
    ];
    let target = rng.choice(targets).unwrap_or_default();
    let mut settings = json!({"deadLetterAddress": target, "expiryAddress": target, "redeliveryDelay": 0});
    settings["autoCreateDeadLetterResources"] = json!(false);
    settings["autoCreateExpiryResources"] = json!(false);
    let setting_count = rng.usize(1..=4);
    for (fields, lossy_setting) in rng.choose_multiple(WILDCARD_SETTINGS, setting_count) {
        // A queue that the broker creates on a missing address would be one that the test cannot find.
        if fields.starts_with("autoCreateDeadLetter") && target != foreign_queue {
            continue;
        }
        merge_fields(&mut settings, fields);
        lossy_settings.extend(lossy_setting.filter(|_| existing_queue.is_some()));
    }
    set_address_settings_on(broker, &context.get_name_on_broker("#"), settings.clone()).await?;

    let has_exclusive_divert = rng.u8(..10) == 0;
    if has_exclusive_divert {
        create_divert_on(broker, &queue, &context.get_name_on_broker("nowhere"), true).await?;
        lossy_settings.push("exclusive divert");
    }

    let dead_lettering = rng
        .choice(["Queue", "Queue", "Broker", "Never"])
        .unwrap_or_default();
    let mut queue_spec = json!({"deadLettering": dead_lettering, "maxDeliveries": 3});
    if rng.u8(..3) == 0 {
        queue_spec["maxMessages"] = json!(10);
    }
    if dead_lettering == "Queue" && rng.u8(..3) == 0 {
        queue_spec["messageTTL"] = json!("700ms");
    }
    let is_target_unreliable = target != foreign_queue || settings["addressFullMessagePolicy"] == "FAIL";
    if dead_lettering != "Queue" && existing_queue.is_some() && is_target_unreliable {
        lossy_settings.extend(["maxDeliveryAttempts", "expiryDelay", "maxExpiryDelay"]);
    }
    let has_ttl = ["expiryDelay", "maxExpiryDelay"]
        .iter()
        .any(|name| settings[name].is_number())
        || queue_spec["messageTTL"].is_string();
    Ok(Scenario {
        description: format!(
            "wildcard {settings}, existing queue {existing_queue:?}, exclusive divert {has_exclusive_divert}"
        ),
        queue_spec,
        dead_letter_queues: vec![FOREIGN_QUEUE.to_owned()],
        lossy_settings: lossy_settings.into_iter().map(str::to_owned).collect(),
        // The broker scans for expired messages every 500 ms.
        max_ttl: if has_ttl { ms(1300) } else { ms(0) },
    })
}
