//! The middleware around every handler, outermost first.

use actix_web::{
    HttpMessage, HttpRequest, HttpResponse, Result,
    body::{BodySize, BoxBody, MessageBody},
    dev::{ServiceRequest, ServiceResponse},
    http::{ConnectionType, Method, StatusCode},
    middleware::Next,
    web::Data,
};
use percent_encoding::percent_decode_str;

use super::{
    Problem, ResponseBudget, Shutdown, access::AccessRules, openapi::Description, query,
    response_budget::HeldPagePermit, streams::NoStream,
};

/// Builds the error response for a path whose clients expect another format. `None` for other
/// paths.
pub type ErrorWriter = fn(&HttpRequest, &Problem) -> Option<HttpResponse>;

/// Serves HEAD with the GET route. The server leaves the body out.
pub(super) async fn head_as_get(
    mut request: ServiceRequest,
    next: Next<BoxBody>,
) -> Result<ServiceResponse> {
    if request.method() != Method::HEAD {
        return next.call(request).await;
    }
    request.head_mut().method = Method::GET;
    // A feed would run forever and, since nothing is written, never notice that its client left.
    let without_feed =
        |body: BoxBody| if body.size() == BodySize::Stream { ().boxed() } else { body };
    Ok(next.call(request).await?.map_body(|_, body| without_feed(body)))
}

/// Makes a stopping node wait for the request. Also closes the connection after a 503, so that the
/// client reconnects to another node.
pub(super) async fn track_in_flight(
    shutdown: Data<Shutdown>,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> Result<ServiceResponse> {
    let _in_flight = shutdown.in_flight.token();
    let mut response = next.call(request).await?;
    if response.status() == StatusCode::SERVICE_UNAVAILABLE && shutdown.stopping.is_cancelled() {
        response.response_mut().head_mut().set_connection_type(ConnectionType::Close);
    }
    Ok(response)
}

pub(super) async fn check_site(
    rules: Data<AccessRules>,
    write_error: Data<ErrorWriter>,
    request: ServiceRequest,
    next: Next<impl MessageBody + 'static>,
) -> Result<ServiceResponse> {
    let Err(problem) = rules.check_site(request.head()) else {
        rules.catch_up_for(request.head()).await;
        return Ok(next.call(request).await?.map_into_boxed_body());
    };
    let refusal = write_error(request.request(), &problem).unwrap_or_else(|| problem.response());
    Ok(request.into_response(refusal))
}

/// Streams a large response through the response budget.
pub(super) async fn budget_response(
    budget: Data<ResponseBudget>,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> Result<ServiceResponse> {
    let (request, response) = next.call(request).await?.into_parts();
    let _until_budgeted = request.extensions_mut().remove::<HeldPagePermit>();
    let response = budget.send(response).await.unwrap_or_else(|problem| problem.response());
    Ok(ServiceResponse::new(request, response))
}

pub(super) async fn write_errors(
    write_error: Data<ErrorWriter>,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> Result<ServiceResponse> {
    let response = next.call(request).await?;
    let problem = response.response().error().and_then(|error| error.as_error());
    Ok(match problem.and_then(|problem| write_error(response.request(), problem)) {
        Some(rewritten) => response.into_response(rewritten),
        None => response,
    })
}

pub(super) async fn check_uri(
    description: Data<Description>,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> Result<ServiceResponse> {
    match uri_problem(&description, request.request()) {
        Some(problem) => Ok(request.error_response(problem)),
        None => next.call(request).await,
    }
}

fn uri_problem(description: &Description, request: &HttpRequest) -> Option<Problem> {
    if let Some(NoStream(problem)) = request.extensions_mut().remove() {
        return Some(problem);
    }
    // The router would decode different invalid bytes to the same text.
    if percent_decode_str(request.path()).decode_utf8().is_err() {
        return Some(Problem::bad_request("the path is not valid UTF-8"));
    }
    let given = Some(request.query_string()).filter(|given| !given.is_empty())?;
    query::check_names(given, &description.query_parameters(request)?).err()
}
