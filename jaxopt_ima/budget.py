from jaxopt_ima.solving.budget import *
