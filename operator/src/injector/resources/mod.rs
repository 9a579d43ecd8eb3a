//! Chooses the sidecar's requests and limits, so that adding it neither gets the pod rejected nor takes away
//! the QoS class Guaranteed.
//!
//! The installation's defaults are adjusted only as far as a constraint requires. A value from an annotation is
//! never adjusted. The functions here perform no I/O.

mod constraints;
mod pod_usage;

use k8s_openapi::api::core::v1::{PodSpec, ResourceRequirements};

pub use self::constraints::NamespacePolicies;
use self::constraints::{Constraints, Maximum, is_compute_quota};
use self::pod_usage::{Amounts, PodUsage, has_guaranteed_containers, is_best_effort};
use super::quantity::{MEBIBYTE, Resource};
use super::settings::{AdmissionError, Settings};

/// The amounts of one resource that the sidecar needs.
struct Profile {
    /// The request, if one is needed and none is configured.
    idle_usage: f64,
    /// A pod that leaves less than this for the limit is rejected.
    min_limit: f64,
    /// The range of a limit that is needed and not configured. Within it, the sidecar gets the app's own limit: an
    /// app spends more on each message than the sidecar does, so it reaches its limit first.
    derived_limit: (f64, f64),
}

fn get_profile(resource: Resource) -> Profile {
    match resource {
        // The sidecar has one thread, so it cannot use more than one core.
        Resource::Cpu => Profile {
            idle_usage: 10.0,
            min_limit: 50.0,
            derived_limit: (250.0, 1000.0),
        },
        Resource::Memory => Profile {
            idle_usage: 16.0 * MEBIBYTE,
            min_limit: 64.0 * MEBIBYTE,
            derived_limit: (256.0 * MEBIBYTE, 256.0 * MEBIBYTE),
        },
    }
}

/// The result of [`size_sidecar`].
#[derive(Debug, Default)]
pub struct Sizing {
    /// The sidecar container's requests and limits.
    pub sidecar: ResourceRequirements,
    /// The pod's new `spec.resources`, if the existing ones have no room for a request that the sidecar must have.
    pub pod_level: Option<ResourceRequirements>,
    pub warnings: Vec<String>,
}

/// Sizes the sidecar for `pod`, which does not have it yet.
///
/// # Errors
/// A LimitRange or the pod's own limit leaves less than the sidecar needs.
pub fn size_sidecar(
    pod: &PodSpec,
    settings: &Settings,
    policies: &NamespacePolicies,
) -> Result<Sizing, AdmissionError> {
    // Such a quota would reject the app's containers, which have no values, once the pod is not BestEffort.
    if is_best_effort(pod)
        && settings.annotated_resources == ResourceRequirements::default()
        && policies.quotas.iter().any(|quota| is_compute_quota(quota, pod))
    {
        return Ok(Sizing::default());
    }
    let mut sizing = Sizing {
        sidecar: settings.resources.clone(),
        ..Sizing::default()
    };
    let mut is_guaranteed = has_guaranteed_containers(pod);
    if is_guaranteed && let Some(resource) = find_burstable_annotation(settings) {
        is_guaranteed = false;
        sizing.warnings.push(format!(
            "annotation queueside.dev/{}-request changes the pod's QoS class from Guaranteed to Burstable; remove it to keep the class",
            resource.name()
        ));
    }
    for resource in Resource::ALL {
        let usage = PodUsage::new(pod, resource);
        let mut constraints = Constraints::new(pod, &usage, resource, policies);
        if is_guaranteed {
            constraints.restrict_container_ratio(1.0);
        }
        let sizer = ResourceSizer {
            resource,
            usage,
            constraints,
            configured: Amounts::new(Some(&settings.resources), resource),
            annotated: Amounts::new(Some(&settings.annotated_resources), resource),
        };
        let limit = sizer.choose_limit(&mut sizing.warnings)?;
        if let Some(limit) = limit {
            resource.set_amount(&mut sizing.sidecar.limits, limit);
        }
        if let Some(request) = sizer.choose_request(limit) {
            resource.set_amount(&mut sizing.sidecar.requests, request);
            sizer.extend_pod_level_resources(pod, request, &mut sizing.pod_level);
        }
    }
    Ok(sizing)
}

/// Returns a resource whose annotated request cannot also be its limit.
fn find_burstable_annotation(settings: &Settings) -> Option<Resource> {
    Resource::ALL.into_iter().find(|resource| {
        let Amounts { request, limit } = Amounts::new(Some(&settings.annotated_resources), *resource);
        let profile = get_profile(*resource);
        let min_unthrottled_limit = match resource {
            Resource::Cpu => profile.derived_limit.0,
            Resource::Memory => profile.min_limit,
        };
        request.is_some_and(|request| limit.map_or(request < min_unthrottled_limit, |limit| limit != request))
    })
}

struct ResourceSizer {
    resource: Resource,
    usage: PodUsage,
    constraints: Constraints,
    /// The installation's defaults, with the annotations applied.
    configured: Amounts,
    annotated: Amounts,
}

impl ResourceSizer {
    fn choose_limit(&self, warnings: &mut Vec<String>) -> Result<Option<f64>, AdmissionError> {
        if self.annotated.limit.is_some()
            || (self.configured.limit.is_none() && !self.constraints.needs_limit)
        {
            return Ok(self.annotated.limit);
        }
        let profile = get_profile(self.resource);
        let (lowest, highest) = profile.derived_limit;
        let app_limit = self.usage.pod_level.limit.unwrap_or(self.usage.total_limit);
        let derived = app_limit
            .clamp(lowest, highest)
            .max(self.configured.request.unwrap_or_default());
        let required = self
            .constraints
            .minimum
            .max(self.annotated.request.unwrap_or_default());
        let preferred = self.configured.limit.unwrap_or(derived).max(required);
        let minimum = profile.min_limit.min(preferred).max(required);

        let name = self.resource.name();
        let format_amount = |amount| self.resource.format_amount(amount);
        let mut maxima = self.list_limit_maxima();
        maxima.sort_by(|left, right| left.amount.total_cmp(&right.amount));
        // An exhausted quota is left to the API server, whose error controllers recognize and retry.
        if let Some(maximum) = maxima
            .iter()
            .find(|maximum| maximum.amount < minimum && !maximum.is_temporary)
        {
            return Err(AdmissionError(format!(
                "{} leaves {} for the sidecar's {name} limit, which must be at least {}; \
                 raise it, or set the annotation queueside.dev/{name}-limit",
                maximum.source,
                format_amount(maximum.amount),
                format_amount(minimum),
            )));
        }
        let Some(maximum) = maxima.first().filter(|maximum| maximum.amount < preferred) else {
            return Ok(Some(preferred));
        };
        let limit = maximum.amount.max(minimum);
        warnings.push(format!(
            "the sidecar's {name} limit is {} instead of {}, because of {}",
            format_amount(limit),
            format_amount(preferred),
            maximum.source,
        ));
        Ok(Some(limit))
    }

    /// With a maximum ratio, a bound on the request also bounds the limit.
    fn list_limit_maxima(&self) -> Vec<Maximum> {
        let mut maxima = self.constraints.limit_maxima.clone();
        let Some(ratio) = self.constraints.container_ratio else {
            return maxima;
        };
        let annotation = format!("the annotation queueside.dev/{}-request", self.resource.name());
        let annotated_request = self
            .annotated
            .request
            .map(|request| Maximum::new(request, annotation));
        for mut maximum in self
            .constraints
            .request_maxima
            .iter()
            .cloned()
            .chain(annotated_request)
        {
            maximum.amount = (maximum.amount * ratio).floor();
            maxima.push(maximum);
        }
        maxima
    }

    fn choose_request(&self, limit: Option<f64>) -> Option<f64> {
        if self.annotated.request.is_some() {
            return self.annotated.request;
        }
        let Self {
            constraints, usage, ..
        } = self;
        let mut request = match self.configured.get_effective_request() {
            Some(request) => request,
            None if constraints.needs_request || limit.is_some() => get_profile(self.resource).idle_usage,
            None => return None,
        };
        for maximum in &constraints.request_maxima {
            request = request.min(maximum.amount);
        }
        // The sidecar shares the pod-level request, and claims only what the app's containers do not.
        if let Some(pod_request) = usage.pod_level.get_effective_request() {
            request = request.min(pod_request - usage.total_request);
        }
        request = request.max(constraints.minimum);
        let Some(limit) = limit else {
            return Some(request);
        };
        if let Some(ratio) = constraints.container_ratio {
            request = request.max((limit / ratio).ceil());
        }
        if let Some(ratio) = constraints.pod_ratio {
            request = request.max(((usage.total_limit + limit) / ratio).ceil() - usage.total_request);
        }
        Some(request.min(limit))
    }

    /// Raises each pod-level value that is below the containers' total request, which the API server rejects.
    fn extend_pod_level_resources(
        &self,
        pod: &PodSpec,
        request: f64,
        extended: &mut Option<ResourceRequirements>,
    ) {
        let total_request = self.usage.total_request + request;
        let is_too_low = |amount: Option<f64>| {
            amount.is_some_and(|amount| (self.usage.total_request..total_request).contains(&amount))
        };
        let copy_resources = || pod.resources.clone().unwrap_or_default();
        if is_too_low(self.usage.pod_level.request) {
            let requests = &mut extended.get_or_insert_with(copy_resources).requests;
            self.resource.set_amount(requests, total_request);
        }
        if is_too_low(self.usage.pod_level.limit) {
            let limits = &mut extended.get_or_insert_with(copy_resources).limits;
            self.resource.set_amount(limits, total_request);
        }
    }
}
