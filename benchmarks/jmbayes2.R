# One default JMbayes2 fit, for benchmarks/fits.py. Writes its draws beside the tables.
# Arguments: case, folder with the tables, seed.
suppressMessages(library(JMbayes2))
arguments <- commandArgs(trailingOnly = TRUE)
case <- arguments[1]
folder <- arguments[2]
seed <- as.integer(arguments[3])
subjects <- read.csv(file.path(folder, "subjects.csv"))
visits <- merge(
  read.csv(file.path(folder, "measurements.csv")),
  subjects[setdiff(names(subjects), c("time", "status"))]
)
visits <- visits[order(visits$id, visits$time), ]
names(subjects)[names(subjects) == "time"] <- "exit"
links <- NULL

if (case == "surveillance500") {
  # It has no imperfect test and no t errors here: detection times count as exact.
  long <- crisk_setup(subjects, statusVar = "status", censLevel = "censored", nameStrata = "cause")
  survival <- coxph(Surv(exit, status2) ~ log_psad:strata(cause), data = long)
  spline <- "ns(time, knots = c(1.483809, 3.554783), Boundary.knots = c(0, 10.22296))"
  markers <- lme(
    as.formula(paste("log2_psa ~", spline, "+ age_c")), data = visits,
    random = as.formula(paste("~", spline, "| id")), control = lmeControl(opt = "optim")
  )
  links <- ~ value(log2_psa):cause + slope(log2_psa, eps = 1, direction = "back"):cause
} else {
  survival <- coxph(Surv(exit, status == "death") ~ female + age_c, data = subjects)
  markers <- list(lme(log(bili) ~ time + female, random = ~ time | id, data = visits))
  if (case == "pbc_three_markers") {
    markers[[2]] <- lme(albumin ~ time, random = ~ time | id, data = visits)
    markers[[3]] <- mixed_model(hepato ~ time, random = ~ 1 | id, data = visits, family = binomial())
  }
}
# One core keeps the chains in this process, where their CPU time is counted.
fit <- jm(survival, markers, time_var = "time", functional_forms = links, seed = seed, cores = 1)

reported <- grep("^(betas|gammas|alphas|sigmas|D)[0-9]*$", names(fit$mcmc), value = TRUE)
draws <- do.call(rbind, lapply(seq_along(fit$mcmc$D), function(chain) {
  cbind(chain = chain, do.call(cbind, lapply(fit$mcmc[reported], `[[`, chain)))
}))
write.csv(draws, file.path(folder, "peer_draws.csv"), row.names = FALSE)

if (case == "pbc_prediction") {
  at_risk <- subjects$id[subjects$exit > 5]
  history <- transform(visits[visits$id %in% at_risk & visits$time <= 5, ], exit = 5, status = "censored")
  seconds <- system.time(
    predict(fit, newdata = history, process = "event", times = 8, n_samples = 200, cores = 1)
  )
  cat(sum(seconds[1:2]), "\n")
}
