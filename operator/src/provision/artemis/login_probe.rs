//! Finds out whether a node admits clients that have no valid login.
//!
//! Jolokia does not show the login modules. But an address's `sendMessage` operation authenticates the login
//! that it is given, with those modules, before it decodes the body. The probe gives it an unknown user and a
//! body that is not Base64, so it always fails, sends nothing, and its error tells which step failed.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use queueside_crds::error::ResourceError;
use serde_json::json;

use super::mbeans;
use super::observed::ObservedState;
use crate::provision::jolokia::Jolokia;

const OPERATION: &str =
    "sendMessage(java.util.Map,int,java.lang.String,boolean,java.lang.String,java.lang.String)";
const BYTES_MESSAGE_TYPE: u8 = 4;
const PROBE_USER: &str = "_qs.anonymous-login-probe";
const INVALID_BASE64: &str = "!!!!";
const LOGIN_REJECTED: &str = "AMQ229031";
const BODY_REJECTED: &str = "Illegal base64";

/// Each rejected login is a warning in the broker's log, so it is repeated only this often, or after a restart.
const PROBE_INTERVAL: Duration = Duration::from_secs(3600);
/// How far a node's uptime may lag behind the operator's clock before it counts as restarted.
const UPTIME_TOLERANCE: Duration = Duration::from_secs(1);

/// Remembers which nodes rejected the probe.
#[derive(Default)]
pub struct LoginProbe {
    /// By node id: when it rejected the probe, and its uptime then.
    rejections: Mutex<HashMap<String, (Instant, Duration)>>,
}

impl LoginProbe {
    /// Returns what to change if the node admits anonymous clients, or if that cannot be ruled out.
    pub async fn find_anonymous_login(
        &self,
        jolokia: &Jolokia,
        observed: &ObservedState,
    ) -> Result<Option<String>, ResourceError> {
        let broker = &observed.broker;
        if !broker.security_enabled {
            return Ok(Some(
                "the broker has security-enabled=false; enable it in broker.xml".to_owned(),
            ));
        }
        let uptime = Duration::from_millis(broker.uptime_millis);
        if self.has_current_rejection(&broker.node_id, uptime) {
            return Ok(None);
        }
        // Without a password, a guest module with `credentialsInvalidate` admits the login too.
        let arguments = json!([null, BYTES_MESSAGE_TYPE, INVALID_BASE64, false, PROBE_USER, null]);
        let mbean = mbeans::format_address_mbean(&observed.node, &broker.management_notification_address);
        let request = json!({"type": "exec", "mbean": mbean, "operation": OPERATION, "arguments": arguments});
        let response = jolokia
            .send_batch(&observed.node.agent, vec![request])
            .await?
            .take_next()?;
        let error = response
            .into_value()
            .err()
            .map(|error| error.message)
            .unwrap_or_default();
        if error.contains(LOGIN_REJECTED) {
            self.rejections
                .lock()
                .insert(broker.node_id.clone(), (Instant::now(), uptime));
            return Ok(None);
        }
        if error.contains(BODY_REJECTED) {
            let advice = "the broker admits an unknown user without a password; remove GuestLoginModule from its \
                          login.config (requireLogin: true on ArkMQ) and restart it";
            return Ok(Some(advice.to_owned()));
        }
        Ok(Some(format!(
            "the check for anonymous logins failed ({error}); let the management login call sendMessage on the \
             address {}",
            broker.management_notification_address
        )))
    }

    fn has_current_rejection(&self, node_id: &str, uptime: Duration) -> bool {
        self.rejections
            .lock()
            .get(node_id)
            .is_some_and(|(probed_at, uptime_at_probe)| {
                let age = probed_at.elapsed();
                age < PROBE_INTERVAL && uptime + UPTIME_TOLERANCE >= *uptime_at_probe + age
            })
    }
}
