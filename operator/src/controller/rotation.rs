//! An Endpoint's passwords, and the state machine that rotates them.
//!
//! The kubelet takes a minute or more to deliver a Secret, so a password cannot be changed in place. An
//! Endpoint therefore alternates between two users on each broker:
//!
//! `Stable` → `CreatingUser` → `PublishingSecret` → `GracePeriod` → `RemovingOldUser` → `Stable`
//!
//! A rotation starts only from `Stable`. The user that it creates has then been removed, together with its
//! connections; a new password alone would leave those open.

use std::time::Duration;

use k8s_openapi::jiff::Timestamp;
use queueside_config::Credentials;

use super::config_secret::ObservedSecret;
use crate::credentials::generate_credentials;
use crate::provision::desired::User;

/// The names of an Endpoint's two users on one broker.
pub type UserNames = [String; 2];

/// The credentials of one Endpoint on all brokers where the operator manages its user.
#[derive(Clone, Debug, Default)]
pub struct CredentialRotation {
    /// What the Secret holds, or is about to hold.
    credentials: Vec<Credentials>,
    /// The request that `credentials` were generated for.
    completed_request: Option<String>,
    state: RotationState,
}

#[derive(Clone, Debug, Default, PartialEq)]
enum RotationState {
    #[default]
    Stable,
    /// The new users are being created on the brokers.
    CreatingUser {
        request: String,
        credentials: Vec<Credentials>,
    },
    /// The new users exist, and the Secret does not name them yet.
    PublishingSecret,
    /// Both users work until `until`.
    GracePeriod { until: Timestamp },
    /// The current revision removes the old users.
    RemovingOldUser,
}

/// What a provisioned revision meant for the rotation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RotationProgress {
    /// No rotation was waiting for the brokers.
    Unchanged,
    /// The new users exist and are now the current ones.
    Rotated,
    /// A rotation was requested, but the operator manages none of the Endpoint's users.
    NoManagedUser,
    /// The old users are removed, so the next rotation can start.
    OldUserRemoved,
}

impl From<&ObservedSecret> for CredentialRotation {
    fn from(secret: &ObservedSecret) -> Self {
        Self {
            credentials: secret.credentials.clone(),
            completed_request: secret.rotation.clone(),
            state: secret.old_user_expires_at.map_or(RotationState::Stable, |until| {
                RotationState::GracePeriod { until }
            }),
        }
    }
}

impl CredentialRotation {
    /// Handles the value `request` of the rotation annotation, and generates any missing password for
    /// `user_names`. An Endpoint without a Secret (`has_secret`) has no pods, so it needs no rotation.
    pub fn start_revision(
        &mut self,
        request: Option<&str>,
        has_secret: bool,
        user_names: &[UserNames],
        now: Timestamp,
    ) {
        if matches!(self.state, RotationState::GracePeriod { until } if until <= now) {
            self.state = RotationState::RemovingOldUser;
        }
        if let Some(request) = request.filter(|request| self.completed_request.as_deref() != Some(request)) {
            self.handle_rotation_request(request.to_owned(), has_secret);
        }
        for names in user_names {
            ensure_credentials(&mut self.credentials, names, &names[0]);
            let alternate_name = self.get_alternate_name(names);
            if let RotationState::CreatingUser { credentials, .. } = &mut self.state {
                ensure_credentials(credentials, names, alternate_name);
            }
        }
    }

    fn handle_rotation_request(&mut self, request: String, has_secret: bool) {
        match &mut self.state {
            _ if !has_secret && self.credentials.is_empty() => self.completed_request = Some(request),
            RotationState::Stable => {
                self.state = RotationState::CreatingUser {
                    request,
                    credentials: Vec::new(),
                }
            }
            RotationState::CreatingUser {
                request: pending_request,
                ..
            } => *pending_request = request,
            RotationState::PublishingSecret
            | RotationState::GracePeriod { .. }
            | RotationState::RemovingOldUser => {}
        }
    }

    /// Advances after every broker has provisioned the current revision.
    pub fn finish_revision(&mut self) -> RotationProgress {
        match std::mem::take(&mut self.state) {
            RotationState::CreatingUser { request, credentials } => {
                self.completed_request = Some(request);
                self.credentials = credentials;
                if self.credentials.is_empty() {
                    return RotationProgress::NoManagedUser;
                }
                self.state = RotationState::PublishingSecret;
                RotationProgress::Rotated
            }
            RotationState::RemovingOldUser => RotationProgress::OldUserRemoved,
            state => {
                self.state = state;
                RotationProgress::Unchanged
            }
        }
    }

    /// Starts the grace period if `secret` holds the new users.
    pub fn record_secret(&mut self, secret: &ObservedSecret) {
        if self.state == RotationState::PublishingSecret
            && secret.rotation == self.completed_request
            && let Some(until) = secret.old_user_expires_at
        {
            self.state = RotationState::GracePeriod { until };
        }
    }

    /// Returns the request that the current passwords were generated for.
    pub fn completed_request(&self) -> Option<&str> {
        self.completed_request.as_deref()
    }

    /// Returns the credentials that pods must use on the broker of `names`.
    pub fn get_credentials(&self, names: &UserNames) -> Option<&Credentials> {
        find_credentials(&self.credentials, names)
    }

    /// Lists those of the two users `names` that must exist on their broker.
    pub fn list_users(&self, names: &UserNames) -> Vec<User> {
        let build_user = |credentials: &Credentials| User {
            name: credentials.username.clone(),
            password: Some(credentials.password.clone()),
        };
        let alternate_user = match &self.state {
            RotationState::CreatingUser { credentials, .. } => {
                find_credentials(credentials, names).map(build_user)
            }
            RotationState::PublishingSecret | RotationState::GracePeriod { .. } => Some(User {
                name: self.get_alternate_name(names).to_owned(),
                password: None,
            }),
            RotationState::Stable | RotationState::RemovingOldUser => None,
        };
        self.get_credentials(names)
            .map(build_user)
            .into_iter()
            .chain(alternate_user)
            .collect()
    }

    /// Returns when the old users expire, for a Secret that is written at `now`.
    pub fn get_old_user_expiry(&self, now: Timestamp, grace_period: Duration) -> Option<Timestamp> {
        match self.state {
            RotationState::PublishingSecret => now.checked_add(grace_period).ok(),
            RotationState::GracePeriod { until } => Some(until),
            RotationState::Stable | RotationState::CreatingUser { .. } | RotationState::RemovingOldUser => {
                None
            }
        }
    }

    /// Returns the rest of the grace period; zero once it is over and until the next revision starts.
    pub fn get_remaining_grace(&self, now: Timestamp) -> Option<Duration> {
        let RotationState::GracePeriod { until } = self.state else {
            return None;
        };
        Some(now.duration_until(until).try_into().unwrap_or_default())
    }

    /// Returns the one of `names` that pods do not use.
    fn get_alternate_name<'a>(&self, names: &'a UserNames) -> &'a str {
        let uses_first = self
            .get_credentials(names)
            .is_some_and(|current| current.username == names[0]);
        if uses_first { &names[1] } else { &names[0] }
    }
}

fn find_credentials<'a>(credentials: &'a [Credentials], names: &UserNames) -> Option<&'a Credentials> {
    credentials
        .iter()
        .find(|candidate| names.contains(&candidate.username))
}

fn ensure_credentials(credentials: &mut Vec<Credentials>, names: &UserNames, new_username: &str) {
    if find_credentials(credentials, names).is_none() {
        credentials.push(generate_credentials(new_username));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GRACE_PERIOD: Duration = Duration::from_secs(600);

    fn build_names() -> UserNames {
        ["a".into(), "b".into()]
    }

    /// Starts a revision, and describes each user as `name`, or `name (old)` if it keeps its password.
    fn start_revision(
        rotation: &mut CredentialRotation,
        request: Option<&str>,
        now: Timestamp,
    ) -> Vec<String> {
        rotation.start_revision(request, true, &[build_names()], now);
        let users = rotation.list_users(&build_names()).into_iter();
        users
            .map(|user| {
                if user.password.is_some() {
                    user.name
                } else {
                    format!("{} (old)", user.name)
                }
            })
            .collect()
    }

    #[test]
    fn second_rotation_waits_until_old_user_is_removed() {
        let start = Timestamp::UNIX_EPOCH;
        let mut rotation = CredentialRotation::default();
        assert_eq!(start_revision(&mut rotation, None, start), ["a"]);
        assert_eq!(start_revision(&mut rotation, Some("1"), start), ["a", "b"]);
        assert_eq!(rotation.finish_revision(), RotationProgress::Rotated);
        rotation.record_secret(&ObservedSecret {
            rotation: Some("1".into()),
            old_user_expires_at: rotation.get_old_user_expiry(start, GRACE_PERIOD),
            ..ObservedSecret::default()
        });
        assert_eq!(rotation.get_remaining_grace(start), Some(GRACE_PERIOD));
        assert_eq!(start_revision(&mut rotation, Some("2"), start), ["b", "a (old)"]);
        assert_eq!(rotation.finish_revision(), RotationProgress::Unchanged);

        let end = start + GRACE_PERIOD;
        assert_eq!(start_revision(&mut rotation, Some("2"), end), ["b"]);
        assert_eq!(rotation.finish_revision(), RotationProgress::OldUserRemoved);
        assert_eq!(start_revision(&mut rotation, Some("2"), end), ["b", "a"]);
    }

    #[test]
    fn old_user_is_kept_for_as_long_as_secret_is_not_written() {
        let mut rotation = CredentialRotation::default();
        start_revision(&mut rotation, Some("1"), Timestamp::UNIX_EPOCH);
        rotation.finish_revision();
        rotation.record_secret(&ObservedSecret::default());
        assert_eq!(
            start_revision(&mut rotation, Some("1"), Timestamp::MAX),
            ["b", "a (old)"]
        );
    }

    #[test]
    fn request_without_managed_user_completes_without_grace_period() {
        let mut rotation = CredentialRotation::default();
        rotation.start_revision(Some("1"), true, &[], Timestamp::UNIX_EPOCH);
        assert_eq!(rotation.finish_revision(), RotationProgress::NoManagedUser);
        assert_eq!(rotation.completed_request(), Some("1"));
        assert_eq!(
            rotation.get_old_user_expiry(Timestamp::UNIX_EPOCH, GRACE_PERIOD),
            None
        );
    }
}
