//! The credentials of the users that the operator creates.

use queueside_config::{Credentials, SecretString, SidecarConfig};
use uuid::Uuid;

/// Returns `username` with a new random password.
pub fn generate_credentials(username: &str) -> Credentials {
    Credentials {
        username: username.to_owned(),
        password: SecretString(Uuid::new_v4().simple().to_string()),
    }
}

/// Lists the credentials that `config` holds, one for each broker that has any.
pub fn list_credentials(config: &SidecarConfig) -> Vec<Credentials> {
    config
        .brokers
        .values()
        .filter_map(|broker| broker.login.clone())
        .collect()
}
