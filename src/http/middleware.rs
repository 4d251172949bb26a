//! What is done around every handler. It is two layers, one on each side of CORS, since each layer
//! costs every request several allocations.

use std::rc::Rc;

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
    Problem, ResponseBudget, Shutdown,
    access::AccessRules,
    openapi::Description,
    query,
    response_budget::HeldPagePermit,
    streams::{NoStream, StreamData},
    write_gate,
};

/// Builds the error response for a path whose clients expect another format. `None` for other
/// paths.
pub type ErrorWriter = fn(&HttpRequest, &Problem) -> Option<HttpResponse>;

/// What one worker thread's middleware needs.
pub(super) struct Context {
    pub streams: StreamData,
    pub rules: Data<AccessRules>,
    pub shutdown: Data<Shutdown>,
    pub responses: Data<ResponseBudget>,
    pub description: Data<Description>,
    pub write_error: ErrorWriter,
}

/// Finds the request's stream, keeps other sites out, and makes a stopping node wait for the answer.
pub(super) async fn outer(
    context: Rc<Context>,
    mut request: ServiceRequest,
    next: Next<impl MessageBody + 'static>,
) -> Result<ServiceResponse> {
    let _in_flight = context.shutdown.in_flight.token();
    context.streams.choose_for(&mut request);
    // HEAD is served by the GET route. The server leaves the body out.
    let is_head = request.method() == Method::HEAD;
    if is_head {
        request.head_mut().method = Method::GET;
    }
    if let Err(problem) = context.rules.check_site(request.head()) {
        let refusal = (context.write_error)(request.request(), &problem);
        return Ok(request.into_response(refusal.unwrap_or_else(|| problem.response())));
    }
    context.rules.catch_up_for(request.head()).await;

    let mut response = next.call(request).await?.map_into_boxed_body();
    // So that the client reconnects to another node.
    if response.status() != StatusCode::SWITCHING_PROTOCOLS
        && context.shutdown.stopping.is_cancelled()
    {
        response.response_mut().head_mut().set_connection_type(ConnectionType::Close);
    }
    // A feed would run forever and, since nothing is written, never notice that its client left.
    if is_head && response.response().body().size() == BodySize::Stream {
        return Ok(response.map_body(|_, _| ().boxed()));
    }
    Ok(response)
}

/// Checks the URI, waits for a synchronous backup, writes an error as the route's clients expect it,
/// and streams a large response through the response budget.
pub(super) async fn inner(
    context: Rc<Context>,
    request: ServiceRequest,
    next: Next<BoxBody>,
) -> Result<ServiceResponse> {
    let gate = write_gate::gate_of(request.request());
    let closed = || write_gate::refusal(&**gate.as_ref()?.0, request.request());
    let mut response = match uri_problem(&context.description, request.request()).or_else(closed) {
        Some(problem) => request.error_response(problem),
        None => next.call(request).await?,
    };
    if let Some((gate, kind)) = gate.filter(|_| response.status().is_success())
        && let Err(problem) = gate.pass(kind).await
    {
        response = response.error_response(problem);
    }
    let (request, response) = response.into_parts();
    let problem = response.error().and_then(|error| error.as_error());
    let rewritten = problem.and_then(|problem| (context.write_error)(&request, problem));

    let _until_budgeted = request.extensions_mut().remove::<HeldPagePermit>();
    let sent = context.responses.send(rewritten.unwrap_or(response)).await;
    Ok(ServiceResponse::new(request, sent.unwrap_or_else(|problem| problem.response())))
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
