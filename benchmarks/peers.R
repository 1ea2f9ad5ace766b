# Time an installed peer on the tables in a folder, and print the result as one line of JSON.
# Usage: Rscript peers.R FastJM|JMbayes2 FOLDER MARKER_COVARIATES HAZARD_COVARIATES [FAMILY,RANDOM ...]
args <- commandArgs(TRUE)
visits <- read.csv(file.path(args[2], "visits.csv"))
subjects <- read.csv(file.path(args[2], "subjects.csv"))
fixed <- as.formula(paste("y ~ time", args[3], sep = if (nzchar(args[3])) " + " else ""))
cpu <- function() sum(proc.time()[c(1, 2, 4, 5)])
report <- function(...) {
  values <- c(...)
  cat("\n{", paste0('"', names(values), '": ', values, collapse = ", "), "}\n", sep = "")
}

if (args[1] == "FastJM") {
  suppressMessages(library(FastJM))
  start <- cpu()
  fit <- jmcs(
    ydata = visits, cdata = subjects, long.formula = fixed, random = ~ time | id,
    surv.formula = as.formula(paste("Surv(exit, cause) ~", args[4])),
    control = jmcs_control(opt = "optim")
  )
  stopifnot(length(fit$beta) > 0)
  report(cpu = cpu() - start)
  quit()
}

suppressMessages(library(JMbayes2))
start <- cpu()
mixed <- eval(bquote(lme(.(fixed), random = ~ time | id, data = visits, control = lmeControl(opt = "optim"))))
markers <- "y"
for (other in strsplit(args[-(1:4)], ",")) {
  markers <- c(markers, paste0("y", length(markers) + 1))
  formulas <- lapply(c(paste(tail(markers, 1), "~ time"), paste("~", other[2], "| id")), as.formula)
  model <- eval(bquote(mixed_model(.(formulas[[1]]), .(formulas[[2]]), data = visits, family = .(call(other[1])))))
  mixed <- c(if (length(markers) == 2) list(mixed) else mixed, list(model))
}
if (max(subjects$cause) == 1) {
  cox <- coxph(as.formula(paste("Surv(exit, cause) ~", args[4])), data = subjects)
  forms <- NULL
} else {
  stacked <- crisk_setup(subjects, statusVar = "cause", censLevel = 0, nameStrata = "CR")
  cox <- coxph(as.formula(paste("Surv(exit, status2) ~ (", args[4], ") : strata(CR) + strata(CR)")), data = stacked)
  forms <- as.formula(paste("~", paste0("value(", markers, "):CR", collapse = " + ")))
}
# Its time is scaled by its effective sample size, so on large data one chain will do.
chains <- if (nrow(subjects) > 1000) 1L else 3L
fit <- jm(cox, mixed, time_var = "time", functional_forms = forms, cores = 1L, n_chains = chains)
seconds <- cpu() - start

# Python computes the effective sample size, with the same code as for pmjoint.
for (chain in seq_along(fit$mcmc$alphas)) {
  draws <- lapply(fit$mcmc[c(paste0("betas", seq_along(markers)), "sigmas", "D", "gammas", "alphas")], function(x) x[[chain]])
  write.csv(do.call(cbind, draws), file.path(args[2], paste0("chain", chain, ".csv")), row.names = FALSE)
}
report(cpu = seconds)
